"""A rank's parameters, gradients and optimizer state, from the model's shapes alone."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Layout
from lightning_sharded.optim.upstream import is_hook_dict
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.grouping import (
    backward_needs_weights,
    choose_units,
    group_parameters,
)
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding


class Share(NamedTuple):
    """The first rank's bytes of one parameter. No other rank holds more."""

    held: int
    moments: int  # the optimizer's state for it
    trains: bool
    gathered: int  # its tensor-parallel part, as a layer gets it; 0 if it is not sharded
    wide_gradient: int  # that part's gradient, as it is reduced
    sent_as: torch.dtype | None
    unit: int | None  # the index of its unit, if it is sharded


class Caller(NamedTuple):
    """A module whose call gathers weights."""

    units: list[int]
    backward_needs_weights: bool


class State(NamedTuple):
    """What the first rank holds at rest, and the sizes of what it gathers."""

    layout: Layout
    shares: dict[str, Share]  # by the parameter's name
    callers: dict[str, Caller]  # by the module's path
    units: list[int]  # the gathered bytes of each
    buffers: int

    @property
    def parameters(self) -> int:
        """The bytes of its shards."""
        return sum(share.held for share in self.shares.values())

    @property
    def gradients(self) -> int:
        """The bytes of their gradients."""
        return sum(share.held for share in self.shares.values() if share.trains)

    @property
    def optimizer(self) -> int:
        """The bytes of the optimizer's state."""
        return sum(share.moments for share in self.shares.values())

    @property
    def all_gathered(self) -> int:
        """The `resident_bytes` that keeps all weights gathered."""
        return sum(share.gathered for share in self.shares.values())

    @property
    def all_wide_gradients(self) -> int:
        """What it takes beyond that to keep all gradients until the optimizer's step."""
        return sum(share.wide_gradient for share in self.shares.values() if share.gathered)


def state_at(
    model: nn.Module,
    cuts: Mapping[nn.Parameter, Cut],
    layout: Layout,
    options: EngineOptions,
    moments: Mapping[nn.Parameter, int],
) -> State:
    """Return what the first rank would hold. It needs no process group.

    `moments` counts the tensors that the optimizer keeps for each parameter.
    """
    shares: dict[Tensor, Share] = {}
    units: list[int] = []
    for group in group_parameters(model, layout, options):
        shards = 1 if group.rows_over is None else layout.size(group.rows_over)
        unit = None if group.rows_over is None else len(units)
        for parameter in group.parameters:
            shard = Sharding(layout, 0, parameter.shape, cuts.get(parameter), group.rows_over)
            held = math.prod(shard.local_shape) * parameter.dtype.itemsize
            elements = math.prod(shard.local_shape) * shards  # Short shards are padded.
            sent_as = None if unit is None else group.sent_as
            gathered = 0 if unit is None else elements * (sent_as or parameter.dtype).itemsize
            wide = elements * torch.promote_types(parameter.dtype, torch.float32).itemsize
            trains, state = parameter.requires_grad, held * moments.get(parameter, 0)
            shares[parameter] = Share(held, state, trains, gathered, wide * trains, sent_as, unit)
        if unit is not None:
            units.append(sum(shares[parameter].gathered for parameter in group.parameters))
    paths = {module: path for path, module in model.named_modules()}
    callers = {}
    for caller, members in choose_units(model).items():
        own = (shares.get(p) for member in members for p in member.parameters(recurse=False))
        indices = dict.fromkeys(share.unit for share in own if share and share.unit is not None)
        callers[paths[caller]] = Caller(list(indices), backward_needs_weights(caller, members))
    by_name = {name: shares[p] for name, p in model.named_parameters() if p in shares}
    return State(layout, by_name, callers, units, sum(buffer.nbytes for buffer in model.buffers()))


def count_moments(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, int]:
    """Return how many tensors of its own shape the optimizer keeps for each parameter.

    It steps a copy of the optimizer once, on a small tensor for each group.
    """
    moments: dict[nn.Parameter, int] = {}
    for group in optimizer.param_groups:
        sample = nn.Parameter(torch.ones(4, 4))
        sample.grad = torch.ones(4, 4)
        trial = _copy_of(optimizer, group, [sample])
        trial.step(lambda: 0.0)
        kept = sum(
            getattr(value, "shape", None) == (4, 4) for value in trial.state[sample].values()
        )
        moments |= {parameter: kept for parameter in group["params"] if parameter.requires_grad}
    return moments


def steps_all_at_once(optimizer: torch.optim.Optimizer, on_gpu: bool) -> bool:
    """Whether it takes torch's `foreach` path, which needs scratch memory for all parameters."""
    foreach = optimizer.defaults.get("foreach", False)
    if foreach is None:
        return on_gpu and not optimizer.defaults.get("fused")
    return bool(foreach)


def _copy_of(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], weights: list[nn.Parameter]
) -> torch.optim.Optimizer:
    """With no state and no hooks, and with one group's settings for other weights."""
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    trial = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("param_groups", "state", "step"):
            vars(trial)[name] = type(value)() if is_hook_dict(name) else copy.deepcopy(value)
    trial.state = defaultdict(dict)
    trial.param_groups = [{**copy.deepcopy(settings), "params": weights}]
    return trial
