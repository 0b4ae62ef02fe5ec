"""What the demos show and leave behind."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from typing_extensions import override


class TokenReport(Callback):
    """Shows tokens per second in the progress bar, and prints a line after each validation."""

    def __init__(self) -> None:
        self._tokens, self._seconds, self._started = 0, 0.0, 0.0

    @override
    def on_train_batch_start(self, *_: Any) -> None:
        self._started = time.perf_counter()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(batch, Tensor) and batch.ndim == 2:
            ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            self._tokens += batch[:, 1:].numel() * ranks
            self._seconds += time.perf_counter() - self._started
            pl_module.log("tokens_per_s", self._tokens / self._seconds, prog_bar=True)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._tokens and "val_loss" in trainer.callback_metrics:
            pl_module.print(
                f"step {trainer.global_step}: val_loss {trainer.callback_metrics['val_loss']:.3f}, "
                f"{self._tokens / self._seconds:,.0f} tokens/s"
            )


class LastStepCheckpoint(ModelCheckpoint):
    """Keeps `last.ckpt`: after each validation, and at whichever step training ends."""

    def __init__(self, dirpath: str | None = None) -> None:
        super().__init__(dirpath, "last", enable_version_counter=False)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            path = self.format_checkpoint_name({})
            trainer.save_checkpoint(path, weights_only=False)
            rank_zero_info(f"Saved step {trainer.global_step} to {path}")
