"""A Lightning strategy: change the layout, not the result."""

from lightning_sharded.compatibility.check import require_private_names

# First, since the imports below would fail on a missing name with no word of the cause.
require_private_names("torch")
require_private_names("lightning")

from lightning_sharded.checkpoint.export.plain import load_full_checkpoint
from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.init.pretrained import load_safetensors
from lightning_sharded.integrations.registration import register_everywhere
from lightning_sharded.integrations.trainer.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.integrations.trainer.loading import load_from_checkpoint
from lightning_sharded.integrations.trainer.logs.throughput import ShardedThroughputMonitor
from lightning_sharded.integrations.trainer.strategy import Sharded2DStrategy
from lightning_sharded.parallel.tensor.shared import mark_shared, unmark_shared
from lightning_sharded.runtime.grad_norm import grad_norm
from lightning_sharded.runtime.load_balancing import global_load_balancing_loss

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

register_everywhere()
