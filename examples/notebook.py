"""What a notebook's cell runs. The trained weights return to the calling process."""

import torch
from lightning.pytorch import Trainer

import lightning_sharded  # noqa: F401  (registers "sharded2d_notebook")
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

model = SmallLlama()
before = model.net.output.weight.detach().clone()

trainer = Trainer(strategy="sharded2d_notebook", accelerator="cpu", devices=2, max_steps=2)
trainer.fit(model, TextData())

after = model.net.output.weight
print("shape:", tuple(after.shape), "trained:", not torch.equal(before, after))
