"""What a rank holds and sends under a layout, from the model's shapes alone."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.optim.upstream import is_hook_dict
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.grouping import group_parameters
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding


class Estimate(NamedTuple):
    """In bytes, for the first rank, which holds the most."""

    parameters: int
    gradients: int
    optimizer: int
    sent: int  # weights and their gradients in one step, if each layer runs once


def estimate(
    model: nn.Module,
    cuts: Mapping[nn.Parameter, Cut],
    layout: Layout,
    options: EngineOptions,
    moments: Mapping[nn.Parameter, int],
) -> Estimate:
    """Return what the first rank would hold and send. It needs no process group.

    `moments` counts the tensors that the optimizer keeps for each parameter.
    """
    held = gradients = state = 0
    sent = 0.0
    for group in group_parameters(model, layout, options):
        shards = layout.size(Role.WEIGHT_SHARDS) if group.is_sharded else 1
        copies = layout.size(Role.GRADIENT_AVERAGE) // shards
        for parameter in group.parameters:
            sharding = Sharding(layout, 0, parameter.shape, cuts.get(parameter), group.is_sharded)
            elements = math.prod(sharding.local_shape)
            own = elements * parameter.dtype.itemsize
            held += own
            state += own * moments.get(parameter, 0)
            # Once for forward and once for backward, to each of the others.
            sent += 2 * (shards - 1) * elements * (group.sent_as or parameter.dtype).itemsize
            if parameter.requires_grad:
                gradients += own
                wide = elements * torch.promote_types(parameter.dtype, torch.float32).itemsize
                sent += wide * (shards - 1)
                sent += wide * 2 * (copies - 1) / copies  # as a ring all-reduce does
    return Estimate(held, gradients, state, round(sent))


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
