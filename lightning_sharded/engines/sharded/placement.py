"""Putting a model's parameters on the mesh, one unit at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightning_sharded.cuts import Cut
from lightning_sharded.engines.base import Unsharded
from lightning_sharded.engines.sharded.grouping import Group, group_parameters
from lightning_sharded.engines.sharded.logical import make_logical
from lightning_sharded.engines.sharded.reader import Reader
from lightning_sharded.engines.sharded.unit import Sharder, Unit, Weight, local_working_copy
from lightning_sharded.mesh import Mesh
from lightning_sharded.shards import PLACE, place_of
from lightning_sharded.upstream import (
    local_of,
    rows_of_split_rows,
    share_gradient_hooks,
    tree_map_only,
    with_local,
)


def place_parameters(
    model: nn.Module, source: Unsharded, sharder: Sharder, reader: Reader
) -> tuple[list[Unit], list[Weight]]:
    """Only one unit is ever whole, and each old parameter lets go of its values as it is read."""
    mesh = sharder.mesh
    names = {parameter: name for name, parameter in model.named_parameters()}
    shapes = {parameter: parameter.shape for parameter in names}
    placed: list[tuple[Group, Unit | list[Tensor]]] = []
    units: list[Unit] = []
    for group in group_parameters(model, mesh.layout, sharder.options):
        parts = [_take_part(parameter, source, mesh) for parameter in group.parameters]
        if group.is_sharded:
            units.append(sharder.make_unit(len(units), parts, group.sent_as))
        placed.append((group, units[-1] if group.is_sharded else parts))
        del parts
    sharder.start()

    weights: list[Weight] = []
    for group, holder in placed:
        unit = holder if isinstance(holder, Unit) else None
        shards = holder.shards if isinstance(holder, Unit) else holder
        for position, (old, shard) in enumerate(zip(group.parameters, shards, strict=True)):
            cut = source.cuts.get(old)
            new = _at_rest(old, shard, shapes[old], cut, mesh, group.is_sharded)
            make_logical(new, reader, len(weights))
            if unit is None:
                at_work = local_working_copy(new, lambda: reader.on_gradient())
            else:
                at_work = unit.at_work[position]
                unit.at_rest.append(new)
            weights.append(Weight(names[old], new, at_work, local_of(new), cut, unit))
            vars(old)["successor"], old.__class__ = new, _Superseded
    for module in model.modules():
        for value in vars(module).values():
            replace_parameters(value)
    return units, weights


def _take_part(parameter: nn.Parameter, source: Unsharded, mesh: Mesh) -> Tensor:
    values = source.values_of(parameter)
    parameter.grad, parameter.data = None, parameter.new_empty(0)
    if (cut := source.cuts.get(parameter)) is None:
        return values
    return cut.part(values, mesh.tp.rank, mesh.tp.size).clone(memory_format=torch.contiguous_format)


def _at_rest(
    old: Tensor, shard: Tensor, shape: torch.Size, cut: Cut | None, mesh: Mesh, sharded: bool
) -> Tensor:
    over_dp: Placement = Replicate()
    if sharded:
        over_dp = rows_of_split_rows(mesh.tp.size) if cut and cut.dim == 0 else Shard(0)
    template = DTensor.from_local(
        shard.to("meta"),
        mesh.weight_mesh,
        [over_dp, Shard(cut.dim) if cut else Replicate()],
        shape=shape,
        stride=torch.empty(shape, device="meta").stride(),
    )
    new = nn.Parameter(with_local(template, shard), old.requires_grad)
    vars(new).update(vars(old))
    rows = (mesh.shard.rank, mesh.shard.size) if sharded else (0, 1)
    vars(new)[PLACE] = place_of(shape, cut, (mesh.tp.rank, mesh.tp.size), rows)
    share_gradient_hooks(old, new)
    return new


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
