"""A tiny language model that learns a rhyme by heart."""

import argparse
import os
import signal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

import lightning_sharded  # noqa: F401  (registers "sharded2d")

TEXT = b"Split the weights and share the load, and any rank can walk the road. " * 20
GLOBAL_BATCH, CONTEXT, WIDTH = 16, 24, 64


class Rhyme(LightningModule):
    """Predicts each next byte. Nothing in it knows of sharding."""

    def __init__(self, crash_at: int | None = None) -> None:
        super().__init__()
        self.crash_at = crash_at
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 256, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits of the byte after each of these."""
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions(torch.arange(length, device=ids.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, ids.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        """Return the mean loss of the batch."""
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def on_train_batch_end(self, outputs: dict[str, Tensor], batch: Tensor, batch_idx: int) -> None:
        """Print the loss now and then."""
        if self.global_step % 10 == 0:
            self.print(f"step {self.global_step}: loss {outputs['loss']:.4f}", flush=True)
        if self.global_step == self.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

    def train_dataloader(self) -> DataLoader:
        """Return this rank's share of each global batch."""
        windows = torch.tensor(list(TEXT)).unfold(0, CONTEXT + 1, 1)
        share = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        sampler = DistributedSampler(windows, **share)
        return DataLoader(windows, GLOBAL_BATCH // share["num_replicas"], sampler=sampler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", default="one-device", help="where to save checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the last of those")
    parser.add_argument("--crash-at", type=int, help="the step at which to kill the run")
    args = parser.parse_args()

    seed_everything(0)
    trainer = Trainer(
        strategy=args.strategy,
        accelerator="cpu",
        devices=args.devices,
        max_steps=60,
        callbacks=ModelCheckpoint(args.folder, every_n_train_steps=20, save_last=True),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(Rhyme(args.crash_at), ckpt_path="last" if args.resume else None)
