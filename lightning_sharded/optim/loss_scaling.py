"""Loss scaling for fp16, with one decision on overflow for all ranks."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from lightning_sharded.optim.state import parameters_of
from lightning_sharded.optim.upstream import check_overflow_with
from lightning_sharded.sharding.engine import Engine


def share_overflow(scaler: torch.amp.GradScaler, engine: Engine) -> None:
    """Make the scaler unscale the shards, and skip a step on all ranks if one has an overflow."""

    def unscale(original: Callable[..., Any], optimizer: Optimizer, *args: Any) -> Any:
        local_parameters = []
        with engine.writing("the unscaling of gradients"):
            for shard in engine.gradient_shards(parameters_of(optimizer)):
                local_parameters.append(shard.values.detach())
                local_parameters[-1].grad = shard.values
            found = original(SimpleNamespace(param_groups=[{"params": local_parameters}]), *args)
        overflow = torch.zeros((), device=engine.mesh.device)
        for flag in found.values():
            overflow += flag.to(overflow.device)
        with engine.mesh.own_world_collectives():
            dist.all_reduce(overflow, dist.ReduceOp.MAX)
        return {overflow.device: overflow}

    check_overflow_with(scaler, unscale)
