"""Which weights are gathered as one, and by which modules."""

from collections import Counter
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.tensors.shards import stays_whole

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A module with more of the model than this is taken apart, unless it is a layer in a stack.
LARGEST_SHARE = 0.25
# Autocast rounds the weights of these layers anyway, so sending them rounded changes no result.
ROUNDED_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Group(NamedTuple):
    """Parameters that become one unit, or that all stay unsharded."""

    parameters: list[nn.Parameter]
    rows_over: Role | None  # With None, every data-parallel rank holds them.
    sent_as: torch.dtype | None


def group_parameters(
    model: nn.Module,
    layout: Layout,
    options: EngineOptions,
    rows_over: Mapping[nn.Parameter, Role] | None = None,
) -> list[Group]:
    """Return the groups of parameters that have the same callers, dtype and shard group.

    A tied weight so gets a unit of its own. `rows_over` is as in `ShardingInput`.
    """
    gatherers: dict[Tensor, dict[nn.Module, None]] = {p: {} for p in model.parameters()}
    for caller, members in choose_units(model).items():
        for member in members:
            for parameter in member.parameters(recurse=False):
                gatherers[parameter][caller] = None
    exact = {
        parameter
        for module in model.modules()
        if type(module) not in ROUNDED_BY_AUTOCAST or "weight" not in parameter_slots(module)
        for parameter in module.parameters(recurse=False)
    }
    alike: dict[Any, list[nn.Parameter]] = {}
    for p in filterfalse(stays_whole, model.parameters()):
        rounded = p not in exact and p.dtype == torch.float32
        sent_as = options.autocast_dtype if rounded else None
        large = p.ndim > 0 and p.numel() > options.largest_unsharded
        role = (rows_over or {}).get(p, Role.WEIGHT_SHARDS)
        alike.setdefault((tuple(gatherers[p]), large, p.dtype, sent_as, role), []).append(p)
    groups = []
    for (gatherer, large, _, sent_as, role), parameters in alike.items():
        spreads = layout.size(role) > 1 or options.cpu_offload
        # Scalars and lone norms are not worth three collectives a step.
        worth_it = large and bool(gatherer) and any(p.ndim > 1 for p in parameters)
        groups.append(Group(parameters, role if spreads and worth_it else None, sent_as))
    return groups


def backward_needs_weights(module: nn.Module, members: list[nn.Module]) -> bool:
    """Whether a call's backward does. A lookup's does not, unless it has a parametrization."""
    return type(module).forward is not nn.Embedding.forward or len(members) > 1


def is_callable(module: nn.Module) -> bool:
    """Whether the module has a forward, unlike a ModuleList."""
    return type(module).forward is not nn.Module.forward


def choose_units(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Map each module that gathers to the modules whose own parameters it gathers."""
    limit = LARGEST_SHARE * _size(model)
    units: dict[nn.Module, list[nn.Module]] = {}

    def visit(module: nn.Module, in_stack: bool) -> None:
        stack = isinstance(module, CONTAINERS)
        if is_callable(module) and not stack:
            small, flat = _size(module) <= limit, not _holds_stack(module)
            # A small layer with a stack inside is a layer of experts.
            if (in_stack and (flat or small)) or (flat and small):
                units[module] = list(module.modules())
                return
            lists = (c for c in module.children() if not is_callable(c) and not list(c.children()))
            units[module] = [module, *lists]
        for child in module.children():
            visit(child, stack)

    for child in model.children():
        visit(child, in_stack=False)
    return units


def stacked_layers(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of a model: the members of its stacks that are made of layers."""
    in_stacks = {
        child for m in model.modules() if isinstance(m, CONTAINERS) for child in m.children()
    }
    return [
        module
        for module, members in choose_units(model).items()
        if module in in_stacks and 1 < len(members) == len(list(module.modules())) and _size(module)
    ]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _holds_stack(module: nn.Module) -> bool:
    """Whether some container inside repeats a layer that is itself made of layers."""
    for container in module.modules():
        if isinstance(container, CONTAINERS):
            kinds = Counter(type(c) for c in container.children() if list(c.children()))
            if any(count > 1 for count in kinds.values()):
                return True
    return False
