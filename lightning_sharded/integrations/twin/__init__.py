"""The Trainer's front end for `pytorch_lightning`, which is a separate copy of Lightning.

The modules of `integrations/trainer/` run a second time here, with their imports renamed.
"""

from lightning_sharded.compatibility.check import require_private_names
from lightning_sharded.integrations.twin.loader import twin_of

require_private_names("pytorch_lightning")
# At once, so that a spawned rank can unpickle their classes by name.
strategy = twin_of("lightning_sharded.integrations.trainer.strategy")
checkpoint_io = twin_of("lightning_sharded.integrations.trainer.checkpoint_io")
throughput = twin_of("lightning_sharded.integrations.trainer.logs.throughput")
