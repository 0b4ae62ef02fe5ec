"""Hybrid sharding with activation checkpointing and one-file checkpoints."""

from lightning.pytorch import Trainer, seed_everything

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

# Before:
#   FSDPStrategy(
#       auto_wrap_policy={Block},
#       activation_checkpointing_policy={Block},
#       sharding_strategy="HYBRID_SHARD",
#       device_mesh=(2, 2),
#   )
strategy = Sharded2DStrategy(
    tensor_parallel_size=1,
    replicate_size=2,
    activation_checkpointing=True,
)

seed_everything(0)
trainer = Trainer(strategy=strategy, accelerator="cpu", devices=4, max_steps=4)
trainer.fit(SmallLlama(), TextData())
trainer.print(f"loss: {trainer.callback_metrics['train_loss']:.2f}")
