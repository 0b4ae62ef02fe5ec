"""Norms and clipping of sharded gradients, with each element counted once."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.optim.upstream import foreach_norm, foreach_scale
from lightning_sharded.sharding.manager import GradientShard, ParameterManager


def gradient_norms(
    manager: ParameterManager, shards: Sequence[GradientShard], norm_type: float
) -> Tensor:
    """Return the norm of each whole gradient. A collective, for use inside `engine.writing`."""
    device = manager.mesh.device
    wide = any(shard.values.dtype == torch.float64 for shard in shards)
    values = [s.values if s.values.numel() else s.values.new_zeros(1) for s in shards]
    each = foreach_norm(values, norm_type, torch.float64 if wide else torch.float32)
    norms = torch.stack([norm.to(device) for norm in each])  # Offloaded shards are on the CPU.
    if math.isinf(norm_type):
        with manager.mesh.own_world_collectives():
            dist.all_reduce(norms, dist.ReduceOp.MAX)
        return norms
    copies = torch.tensor([shard.copies for shard in shards]).to(device, non_blocking=True)
    powers = norms.double().pow(norm_type) / copies
    with manager.mesh.own_world_collectives():
        dist.all_reduce(powers)
    return powers.pow(1 / norm_type).to(norms.dtype)


@torch.no_grad()
def clip_by_norm(
    manager: ParameterManager,
    parameters: Iterable[Tensor],
    limit: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `limit`, and return what it was.

    A collective. With `error_if_nonfinite` it waits for the device, and may raise a RuntimeError.
    """
    with manager.writing(Label.CLIPPING):
        if not (shards := manager.gradient_shards(parameters)):
            return torch.tensor(0.0)
        total: Tensor = torch.linalg.vector_norm(
            gradient_norms(manager, shards, norm_type), norm_type
        )
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                "The norm of the gradients is non-finite, so it cannot be clipped. To scale them "
                "by it all the same, set error_if_nonfinite=False."
            )
        factor = (limit / (total + 1e-6)).clamp(max=1.0)  # as torch's clip_grad_norm_
        for device in {shard.values.device for shard in shards}:
            there = [shard.values for shard in shards if shard.values.device == device]
            foreach_scale(there, factor.to(device))
    return total


@torch.no_grad()
def clip_by_value(manager: ParameterManager, parameters: Iterable[Tensor], limit: float) -> None:
    """Clamp each element of the gradients to plus or minus `limit`. All ranks must call it."""
    with manager.writing(Label.CLIPPING):
        for shard in manager.gradient_shards(parameters):
            shard.values.clamp_(-limit, limit)
