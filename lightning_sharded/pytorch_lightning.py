"""The public names, for code that imports `pytorch_lightning` in place of `lightning.pytorch`."""

from typing import TYPE_CHECKING

from lightning_sharded import (
    SlowPathWarning,
    global_load_balancing_loss,
    grad_norm,
    load_from_checkpoint,
    load_full_checkpoint,
    load_safetensors,
    mark_shared,
    unmark_shared,
)

if TYPE_CHECKING:  # The two copies have one source.
    from lightning_sharded import Sharded2DStrategy, ShardedCheckpointIO, ShardedThroughputMonitor
else:
    from lightning_sharded.integrations import twin

    Sharded2DStrategy = twin.strategy.Sharded2DStrategy
    ShardedCheckpointIO = twin.checkpoint_io.ShardedCheckpointIO
    ShardedThroughputMonitor = twin.throughput.ShardedThroughputMonitor

__all__ = [
    "Sharded2DStrategy",
    "ShardedCheckpointIO",
    "ShardedThroughputMonitor",
    "SlowPathWarning",
    "global_load_balancing_loss",
    "grad_norm",
    "load_from_checkpoint",
    "load_full_checkpoint",
    "load_safetensors",
    "mark_shared",
    "unmark_shared",
]
