"""Putting a model's parameters on the mesh, one unit at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightning_sharded.engines.base import EngineOptions
from lightning_sharded.engines.fsdp2.logical import make_logical
from lightning_sharded.engines.fsdp2.reader import Reader
from lightning_sharded.engines.fsdp2.unit import Unit, Weight, local_working_copy
from lightning_sharded.mesh import TENSOR_PARALLEL, Mesh
from lightning_sharded.upstream import (
    local_of,
    parameter_slots,
    share_gradient_hooks,
    tree_map_only,
)

# Autocast rounds the weights of these layers anyway, so sending them rounded changes no result.
ROUNDED_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)

Callers = Mapping[nn.Module, list[nn.Module]]


def place_parameters(
    model: nn.Module, callers: Callers, mesh: Mesh, options: EngineOptions, reader: Reader
) -> tuple[list[Unit], list[Weight]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    units: list[Unit] = []
    weights: list[Weight] = []
    for (sharded, dtype), parameters in _group_parameters(model, callers, mesh, options):
        dims = [options.split_dims.get(parameter) for parameter in parameters]
        placed = [_on_mesh(p, d, mesh, not sharded) for p, d in zip(parameters, dims, strict=True)]
        unit = Unit(len(units), placed, mesh, dtype) if sharded else None
        if unit is None:
            at_rest: list[Tensor] = [nn.Parameter(p, p.requires_grad) for p in placed]
            at_work = [local_working_copy(p, lambda: reader.on_gradient()) for p in at_rest]
        else:
            units.append(unit)
            at_rest, at_work = unit.at_rest, unit.at_rest  # until the first gather
        for old, new, working, dim in zip(parameters, at_rest, at_work, dims, strict=True):
            vars(new).update(vars(old))
            share_gradient_hooks(old, new)
            make_logical(new, reader, len(weights))
            weights.append(Weight(names[old], new, working, local_of(new), dim, unit))
            old.grad, old.data = None, old.new_empty(0)
            vars(old)["successor"], old.__class__ = new, _Superseded
    for module in model.modules():
        for value in vars(module).values():
            replace_parameters(value)
    return units, weights


def _group_parameters(
    model: nn.Module, callers: Callers, mesh: Mesh, options: EngineOptions
) -> Iterable[tuple[tuple[bool, torch.dtype | None], list[nn.Parameter]]]:
    """Parameters with the same callers and dtype go together. A tied one so gets its own unit."""
    gatherers: dict[Tensor, dict[nn.Module, None]] = {p: {} for p in model.parameters()}
    for caller, members in callers.items():
        for member in members:
            for parameter in member.parameters(recurse=False):
                gatherers[parameter][caller] = None
    exact = {
        parameter
        for module in model.modules()
        if type(module) not in ROUNDED_BY_AUTOCAST or "weight" not in parameter_slots(module)
        for parameter in module.parameters(recurse=False)
    }
    groups: dict[Any, list[nn.Parameter]] = {}
    for p in model.parameters():
        rounded = p not in exact and p.dtype == torch.float32
        sent_as = options.autocast_dtype if rounded else None
        groups.setdefault((tuple(gatherers[p]), p.ndim > 0, p.dtype, sent_as), []).append(p)
    for (gatherer, _, _, sent_as), parameters in groups.items():
        # Scalars and lone norms are not worth three collectives a step.
        sharded = mesh.dp.size > 1 and bool(gatherer) and any(p.ndim > 1 for p in parameters)
        yield (sharded, sent_as), parameters


def _on_mesh(parameter: Tensor, split_dim: int | None, mesh: Mesh, with_dp: bool) -> Tensor:
    """FSDP2 adds the data-parallel dimension to those that it shards."""
    placements: list[Placement] = [Replicate() if split_dim is None else Shard(split_dim)]
    local = parameter.detach().to(mesh.device).contiguous()
    if with_dp:
        placed = DTensor.from_local(local, mesh.device_mesh, [Replicate(), *placements])
    else:
        placed = DTensor.from_local(local, mesh.device_mesh[TENSOR_PARALLEL], placements)
    return placed.requires_grad_(parameter.requires_grad)


class _Superseded(nn.Parameter):
    """A parameter from before sharding, which a callback may still hold. It acts as the new one."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Superseded, lambda old: old.successor, (args, kwargs or {}))
        return func(*args, **kwargs)


def replace_parameters(value: Any, depth: int = 3) -> Any:
    """In place, also in lists and dicts such as parameter groups that `__init__` made."""
    if isinstance(value, _Superseded):
        return value.successor
    if depth and type(value) in (list, dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = replace_parameters(item, depth - 1)
    return value
