"""A hand-written training loop at 2x2, with a checkpoint."""

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

import lightning_sharded  # noqa: F401  (registers "sharded2d")

fabric = Fabric(strategy="sharded2d", accelerator="cpu", devices=4)
fabric.launch()
with fabric.init_module():
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
loader = fabric.setup_dataloaders(DataLoader(torch.ones(16, 8), batch_size=4))

for batch in loader:
    fabric.backward(model(batch).square().mean())
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()

fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer, "epoch": 1})
fabric.print(fabric.load("fabric.ckpt", {"model": model, "optimizer": optimizer}))
