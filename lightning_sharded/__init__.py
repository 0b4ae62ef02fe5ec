"""A Lightning strategy: change the layout, not the result."""

from lightning_sharded.checkpoint.export import load_full_checkpoint
from lightning_sharded.checkpoint.pretrained import load_safetensors
from lightning_sharded.plugin.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.plugin.functions import grad_norm, load_from_checkpoint
from lightning_sharded.plugin.strategy import Sharded2DStrategy
from lightning_sharded.tensor_parallel.shared import mark_shared, unmark_shared

__all__ = [
    "Sharded2DStrategy",
    "ShardedCheckpointIO",
    "grad_norm",
    "load_from_checkpoint",
    "load_full_checkpoint",
    "load_safetensors",
    "mark_shared",
    "unmark_shared",
]

Sharded2DStrategy.register_strategies()
