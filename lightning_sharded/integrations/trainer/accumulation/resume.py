"""Resuming at the start of an accumulation window, whatever its size was at the save."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.position import Position
from lightning_sharded.data.samplers import Resumed, batch_size_of
from lightning_sharded.integrations.trainer.resume import loop_state


class ResumedWindows:
    """For one fit. `samples` is its `global_batch_size`. With None, it only warns of a change."""

    def __init__(self, trainer: Trainer, ranks: int, samples: int | None) -> None:
        self._trainer, self._ranks, self._samples = trainer, ranks, samples
        self._saved: Position | None = None
        self._done = 0  # the batches of the saved epoch
        self._end: tuple[int, int] | None = None  # that epoch, and its batches in this run

    def read(self, checkpoint: dict[str, Any]) -> None:
        """Take the saved position. One inside a window is edited to that window's start."""
        own, loop = checkpoint.get(OWN_KEY, {}), checkpoint.get("loops", {}).get("fit_loop")
        if loop is None or not own.get("position"):
            return
        saved = self._saved = Position.from_saved(own["position"])
        if self._samples is not None and not saved.exhausted:
            undone = loop_state.undo_open_window(loop, saved.accumulate)
            if undone and saved.seen is not None:
                saved.seen -= undone * saved.dp * (saved.batch_size or 1)
                own["position"]["seen"] = saved.seen
                own["loaders"] = []  # Their states are past that.
        self._done = loop[loop_state.BATCHES]["current"]["processed"]

    def _batches_done(self) -> int:
        """Return the batches of this run that make as many optimizer steps as were saved."""
        size = self._trainer.accumulate_grad_batches
        if self._saved is None:
            counts: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
            return math.ceil(int(counts.processed) / size) * size
        return math.ceil(self._done / self._saved.accumulate) * size

    def prepare(self, loaders: list[RankLoader]) -> None:
        """Make several loaders go on after as many steps, if those take the same samples."""
        saved = self._saved
        if saved is None or saved.finished or saved.global_batch_size != self._samples:
            return
        for number, batches in enumerate(loader.batches for loader in loaders):
            if len(loaders) == 1 or not (batches and batches.is_sized) or batches.resumed:
                continue
            if (order := saved.order_of(number, batches.seed)) is not None:
                seen = self._batches_done() % len(batches) * batches.items_per_step
                batches.resumed = Resumed(
                    saved.epoch, partial(int, seen), order.shuffled, order.generator
                )

    def start(self, loaders: list[RankLoader]) -> None:
        """Move the fit loop's count of batches. Call it before that follows a loader's position."""
        trainer, saved = self._trainer, self._saved
        if saved is not None:
            self._warn_of_new_global_batch(saved, loaders)
        is_resumed = trainer.fit_loop.epoch_loop.restarting and not (saved and saved.finished)
        if self._samples is not None and is_resumed:
            done = min(self._batches_done(), trainer.num_training_batches)
            loop_state.go_to_batch(trainer, int(done))
            batches = loaders[0].batches if len(loaders) == 1 else None
            if saved and saved.seen is not None and batches and batches.resumed:
                self._end = (
                    saved.epoch,
                    batches.index_at(saved.seen) + batches.count_from(saved.seen),
                )
        self._saved = None

    def on_batch(self) -> None:
        """An epoch that began with another global batch may end before Lightning expects it to."""
        loop = self._trainer.fit_loop.epoch_loop
        if self._end == (self._trainer.current_epoch, loop.batch_idx + 1):
            loop.batch_progress.is_last_batch = True

    def _warn_of_new_global_batch(self, saved: Position, loaders: list[RankLoader]) -> None:
        size = batch_size_of(loaders[0]) if len(loaders) == 1 else None
        counted = size and size * self._ranks * self._trainer.accumulate_grad_batches
        old, new = saved.global_batch_size or saved.global_batch, self._samples or counted
        if old and new and old != new:
            rank_zero_warn(
                f"The global batch was {old} samples and is now {new}. To keep it on any number "
                f"of ranks, pass global_batch_size={old} to the strategy."
            )
