"""Norms and clipping of sharded gradients, with each element counted once."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.optim.upstream import foreach_norm, foreach_scale
from lightning_sharded.sharding.engine import Engine, GradientShard


def gradient_norms(engine: Engine, shards: Sequence[GradientShard], norm_type: float) -> Tensor:
    """Return the norm of each whole gradient. A collective, for use inside `engine.writing`."""
    device = engine.mesh.device
    wide = any(shard.values.dtype == torch.float64 for shard in shards)
    values = [s.values if s.values.numel() else s.values.new_zeros(1) for s in shards]
    each = foreach_norm(values, norm_type, torch.float64 if wide else torch.float32)
    norms = torch.stack([norm.to(device) for norm in each])  # Offloaded shards are on the CPU.
    if math.isinf(norm_type):
        with engine.mesh.own_world_collectives():
            dist.all_reduce(norms, dist.ReduceOp.MAX)
        return norms
    copies = torch.tensor([shard.copies for shard in shards]).to(device, non_blocking=True)
    powers = norms.double().pow(norm_type) / copies
    with engine.mesh.own_world_collectives():
        dist.all_reduce(powers)
    return powers.pow(1 / norm_type).to(norms.dtype)


@torch.no_grad()
def clip_by_norm(engine: Engine, parameters: Iterable[Tensor], limit: float) -> None:
    """Scale the gradients, so that their joint 2-norm is at most `limit`. A collective."""
    with engine.writing("the clipping of gradients"):
        if shards := engine.gradient_shards(parameters):
            total = torch.linalg.vector_norm(gradient_norms(engine, shards, 2.0))
            factor = (limit / (total + 1e-6)).clamp(max=1.0)  # as torch's clip_grad_norm_
            for device in {shard.values.device for shard in shards}:
                there = [shard.values for shard in shards if shard.values.device == device]
                foreach_scale(there, factor.to(device))


@torch.no_grad()
def clip_by_value(engine: Engine, parameters: Iterable[Tensor], limit: float) -> None:
    """Clamp each element of the gradients to plus or minus `limit`. All ranks must call it."""
    with engine.writing("the clipping of gradients"):
        for shard in engine.gradient_shards(parameters):
            shard.values.clamp_(-limit, limit)
