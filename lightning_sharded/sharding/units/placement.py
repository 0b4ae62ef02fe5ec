"""Putting a model's parameters on the mesh, one unit at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.gradients import derivatives, hooks
from lightning_sharded.sharding.gradients.hooks import postpone_hooks
from lightning_sharded.sharding.options import ShardingInput
from lightning_sharded.sharding.units.engine import Engine
from lightning_sharded.sharding.units.grouping import Group, group_parameters
from lightning_sharded.sharding.units.unit import Unit
from lightning_sharded.sharding.weights import weight, working
from lightning_sharded.sharding.weights.weight import Weight, Weights
from lightning_sharded.sharding.weights.working import CURRENT, StaleParameter
from lightning_sharded.tensors.cuts import chunk_span
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.upstream import as_plain_tensors, share_gradient_hooks
from lightning_sharded.tensors.whole import functions, operations
from lightning_sharded.tensors.whole.access import Values
from lightning_sharded.tensors.whole.packed import Params4bit
from lightning_sharded.tensors.whole.proxies import LogicalTensor, register_rules

LARGEST_SEARCHED = 1024
_MODULES_WITH_RULES = (functions, derivatives, hooks, weight, working)


def place_parameters(
    model: nn.Module, source: ShardingInput, engine: Engine, weights: Weights
) -> list[Weight]:
    """Replace each parameter by a sharded one, and return what that adds to `weights`.

    A collective. Only one unit is ever whole, and each old parameter lets go of its values as it
    is read.
    """
    register_rules(operations.dispatch, *(module.RULES for module in _MODULES_WITH_RULES))
    mesh = engine.mesh
    device = torch.empty(0, device=mesh.device).device  # as tensors name it
    names = {parameter: name for name, parameter in model.named_parameters()}
    shapes = {parameter: parameter.shape for parameter in names}
    placed: list[tuple[Group, Unit | list[Tensor]]] = []
    for group in group_parameters(model, mesh.layout, engine.options, source.rows_over):
        rows_read = group.rows_over if engine.reads_own_rows_alone else None
        parts = [_take_part(p, source, mesh, rows_read) for p in group.parameters]
        if group.rows_over is not None:
            name = _common_name([names[parameter] for parameter in group.parameters])
            placed.append((group, engine.add_unit(name, parts, group.rows_over, group.sent_as)))
        else:
            placed.append((group, parts))
        del parts
    engine.start()

    replacements: dict[int, Tensor] = {}
    earlier = len(weights.all)
    for group, holder in placed:
        unit = holder if isinstance(holder, Unit) else None
        shards = holder.shards if isinstance(holder, Unit) else holder
        for position, (old, shard) in enumerate(zip(group.parameters, shards, strict=True)):
            cut = source.cuts.get(old)
            sharding = Sharding(mesh.layout, mesh.world.rank, shapes[old], cut, group.rows_over)
            new = replacements[id(old)] = _replacement_for(
                old, Values(weights.access, sharding, shard, device)
            )
            unsharded_param = unit.unsharded_params[position] if unit else None
            weights.all.append(Weight(names[old], new, unsharded_param, unit, weights))
            if unit is not None:
                unit.sharded_params.append(new)
    for unit in engine.units:
        unit.note_users()
    weights.access.publish(each.values for each in weights.all)
    for module in model.modules():
        replace_parameters(vars(module), replacements, depth=4)
    return weights.all[earlier:]


def _common_name(names: list[str]) -> str:
    """The longest dotted path that all the names share, or else the first name."""
    path = names[0]
    while path and not all(f"{name}.".startswith(f"{path}.") for name in names):
        path = path.rpartition(".")[0]
    return path or names[0]


def _take_part(
    parameter: nn.Parameter, source: ShardingInput, mesh: Mesh, rows_over: Role | None
) -> Tensor:
    """What tensor parallelism leaves this rank. With `rows_over`, only its own rows are set."""
    values = source.values_of(parameter)
    parameter.grad, parameter.data = None, parameter.new_empty(0)
    if (cut := source.cuts.get(parameter)) is None:
        return values
    shape = Sharding(mesh.layout, mesh.world.rank, values.shape, cut).local_shape
    part = rows = values.new_empty(shape)
    if rows_over is not None:
        shards = mesh.axis(rows_over)
        rows = part.narrow(0, *chunk_span(len(part), shards.rank, shards.size))
    Sharding(mesh.layout, mesh.world.rank, values.shape, cut, rows_over).fill(rows, values)
    return part


def _replacement_for(old: nn.Parameter, values: Values) -> LogicalTensor:
    """The parameter that takes the place of `old`, with its attributes and its hooks."""
    new: Any = nn.Parameter(LogicalTensor.over(values), old.requires_grad)
    vars(new).update(vars(old))
    if type(old).__name__ == Params4bit.__name__:
        new.__class__ = Params4bit
    with as_plain_tensors():
        share_gradient_hooks(old, new)
        postpone_hooks(new)
    new.hashes_as = old
    vars(old)[CURRENT], old.__class__ = new, StaleParameter
    return new


def replace_parameters(value: Any, replacements: dict[int, Tensor], depth: int = 3) -> Any:
    """In place, also in containers such as the parameter groups that `__init__` made.

    `replacements` are the new parameters by the ids of the old. Those ids are replaced too.
    """
    if isinstance(value, StaleParameter):
        return replacements.get(id(value), value)
    if type(value) is int and value in replacements:
        return id(replacements[value])
    if not depth or not isinstance(value, list | dict | set | tuple | frozenset):
        return value
    if len(value) > LARGEST_SEARCHED + 4 * len(replacements):  # It is data.
        return value
    old = [*value.keys(), *value.values()] if isinstance(value, dict) else list(value)
    new = [replace_parameters(item, replacements, depth - 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, list):
        value[:] = new
    elif isinstance(value, dict | set):
        half = len(value)
        value.clear()
        value.update(zip(new[:half], new[half:], strict=True) if isinstance(value, dict) else new)
    elif type(value) in (tuple, frozenset):
        return type(value)(new)
    return value
