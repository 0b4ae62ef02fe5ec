"""A rank's parameters, gradients and optimizer state, from the model's shapes alone."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.optim.upstream import is_hook_dict
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.grouping import choose_units, group_parameters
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


class State(NamedTuple):
    """What the first rank holds at rest, and the sizes of what it gathers."""

    layout: Layout
    shares: dict[str, Share]  # by the parameter's name
    gathers: dict[str, int]  # by a module's path, the bytes that its call gathers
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
    for group in group_parameters(model, layout, options):
        shards = layout.size(Role.WEIGHT_SHARDS) if group.is_sharded else 1
        for parameter in group.parameters:
            shard = Sharding(layout, 0, parameter.shape, cuts.get(parameter), group.is_sharded)
            held = math.prod(shard.local_shape) * parameter.dtype.itemsize
            elements = math.prod(shard.local_shape) * shards  # Short shards are padded.
            sent_as = group.sent_as if group.is_sharded else None
            gathered = elements * (sent_as or parameter.dtype).itemsize if group.is_sharded else 0
            wide = elements * torch.promote_types(parameter.dtype, torch.float32).itemsize
            trains, state = parameter.requires_grad, held * moments.get(parameter, 0)
            shares[parameter] = Share(held, state, trains, gathered, wide if trains else 0, sent_as)
    paths = {module: path for path, module in model.named_modules()}
    gathers = {}
    for caller, members in choose_units(model).items():
        own = {parameter for member in members for parameter in member.parameters(recurse=False)}
        gathers[paths[caller]] = sum(shares[p].gathered for p in own if p in shares)
    by_name = {name: shares[p] for name, p in model.named_parameters() if p in shares}
    return State(layout, by_name, gathers, sum(buffer.nbytes for buffer in model.buffers()))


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
