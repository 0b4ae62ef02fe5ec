"""A model that is built in configure_model, so that no rank ever holds all of it."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_sharded  # noqa: F401  (registers "sharded2d")


class Large(LightningModule):
    """A stack of wide layers."""

    def configure_model(self) -> None:
        """Build the layers. Lightning calls this before each fit, validate, test and predict."""
        if not hasattr(self, "net"):
            self.net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        """Return the error of reproducing the input."""
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters())


model = Large()
trainer = Trainer(strategy="sharded2d", accelerator="cpu", devices=2, max_steps=2)
trainer.fit(model, DataLoader(torch.randn(8, 1024), batch_size=2))

held = sum(p.to_local().nbytes for p in model.parameters())
total = sum(p.nbytes for p in model.parameters())
trainer.print(f"This rank holds {held / 1e6:.0f} MB of {total / 1e6:.0f} MB.")
