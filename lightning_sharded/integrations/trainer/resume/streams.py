"""The positions of a fit's streams: as of the last batch that was trained on, and back again."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.data import sized_len

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.position import Position
from lightning_sharded.data.stream.loader import StreamLoader
from lightning_sharded.data.stream.position import merged
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.resume import loop_state
from lightning_sharded.runtime.state.per_rank import gather_for_save

ByLoader = dict[int, list[dict[str, Any]]]


class Streams:
    """Follows one `fit`."""

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._saved: ByLoader = {}
        self._final: ByLoader | None = None

    def read(self, saved: ByLoader, position: Position | None) -> None:
        """Take the positions of all ranks. The fit loop's own tells whether their pass is over."""
        epoch = None if position is None or position.exhausted else position.epoch
        self._saved = {
            number: [each | {"is_over": each["epoch"] != epoch} for each in positions]
            for number, positions in saved.items()
        }

    def prepare(self, loader: RankLoader) -> None:
        """Make a loader go on from its position. Lightning may ask for its loaders twice."""
        if isinstance(loader, StreamLoader) and (saved := self._saved.get(loader.context.number)):
            loader.resume_from(saved)

    def has_position(self, loader: RankLoader) -> bool:
        """Whether the checkpoint has one for this loader."""
        return loader.tracker is not None and bool(self._saved.get(loader.context.number))

    def move_count_of_batches(self, loaders: list[RankLoader]) -> None:
        """At another size, the same samples are another number of batches."""
        trainer, (loader, *others) = self._trainer, loaders
        if others or loader.tracker is None or (steps := loader.tracker.steps_done()) is None:
            return
        (done, extra), window = steps, trainer.accumulate_grad_batches
        if sized_len(loader) is None:
            loop_state.go_to_batch(trainer, math.ceil(done / window) * window)
        else:  # Too high a count would cut the epoch short.
            loop_state.go_to_batch(trainer, max(done - extra, 0) // window * window)

    def on_batch(self, loaders: list[RankLoader]) -> None:
        """Note that a training batch starts. Lightning must count a resumed pass's last as such."""
        self._saved, trainer, (loader, *others) = {}, self._trainer, loaders
        current = None if others or loader.tracker is None else loader.tracker.latest
        if current is not None and current.is_at_last_batch:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
            if trainer.num_training_batches == len(loader) and loader.context.window == 1:
                loop_state.go_to_batch(trainer, len(loader) - 1)  # or it would not validate

    def _own(self, loaders: list[RankLoader]) -> ByLoader:
        counts: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        ahead = upstream.has_fetched_ahead(self._trainer) + counts.ready - counts.processed
        ahead *= counts.processed < self._trainer.num_training_batches  # Lightning drops that one.
        # With a `global_batch_size`, a resume starts an unfinished window again.
        return {
            each.context.number: each.tracker.state(ahead + counts.processed % each.context.window)
            for each in loaders
            if each.tracker is not None
        }

    def end(self, loaders: list[RankLoader]) -> None:
        """Keep the positions, since Lightning forgets its fetcher and a save may still follow."""
        self._final = self._own(loaders)

    def to_save(self, loaders: list[RankLoader]) -> ByLoader:
        """Return all ranks' positions on rank 0. A collective."""
        own = self._own(loaders) if self._final is None else self._final
        if self._saved or not own:
            return self._saved
        everyones = gather_for_save(own, self._mesh)
        return {n: merged([each[n] for each in everyones]) for n in own if everyones}
