"""Loss scaling for fp16, with one decision on overflow for all ranks."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.optim.upstream import check_overflow_with
from lightning_sharded.sharding.manager import ParameterManager


def share_overflow(scaler: torch.amp.GradScaler, manager: ParameterManager) -> None:
    """Make the scaler unscale the shards, and skip a step on all ranks if one has an overflow."""

    def unscale(
        original: Callable[..., Any],
        optimizer: Optimizer,
        inverse_scale: Tensor,
        _: Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, Tensor]:
        overflow = torch.zeros((), device=manager.mesh.device)
        with manager.writing(Label.UNSCALING):
            for device, holders in _holders_by_device(manager, optimizer).items():
                # The scaler's own copy to the host does not block, and is read too early.
                factor, flag = inverse_scale.to(device), torch.zeros((), device=device)
                groups = SimpleNamespace(param_groups=[{"params": holders}])
                for found in original(groups, factor, flag, allow_fp16).values():
                    overflow += found.to(overflow.device)
        with manager.mesh.own_world_collectives():
            dist.all_reduce(overflow, dist.ReduceOp.MAX)
        return {overflow.device: overflow}

    check_overflow_with(scaler, unscale)


def _holders_by_device(
    manager: ParameterManager, optimizer: Optimizer
) -> dict[torch.device, list[Tensor]]:
    """Plain tensors whose `.grad`s are this rank's shards of the gradients."""
    holders: dict[torch.device, list[Tensor]] = {}
    for shard in manager.gradient_shards(parameters_of(optimizer)):
        holder = shard.values.detach()
        holder.grad = shard.values
        holders.setdefault(holder.device, []).append(holder)
    return holders
