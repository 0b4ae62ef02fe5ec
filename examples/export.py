"""Trains on two ranks, and loads the checkpoint as an ordinary model on one."""

from lightning.pytorch import Trainer

from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

trainer = Trainer(strategy="sharded2d", accelerator="cpu", devices=2, max_steps=2)
trainer.fit(SmallLlama(width=32), TextData())
trainer.save_checkpoint("trained.ckpt")  # on all ranks

if trainer.is_global_zero:
    model = SmallLlama.load_from_checkpoint("trained.ckpt")
    weight = model.net.output.weight
    print(type(weight).__name__, tuple(weight.shape))
