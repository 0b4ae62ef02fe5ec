"""Following the Trainer's batches and epochs, so that all ranks end each with the same metrics.

`logged_values.py` has the numbers. A torchmetrics object syncs itself, in the order of its first
`self.log`, and at the end of each loader that gave the rank a batch. Here the ranks first agree on
both, since a rank may have had no batch.
"""

import contextlib
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from torchmetrics import Metric

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Among
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.peers import count_samples
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.loaders import Loaders, rank_loaders
from lightning_sharded.integrations.trainer.logs.logged_values import LoggedValues
from lightning_sharded.runtime.metrics import ignoring_updates, sync_metrics_over_data
from lightning_sharded.runtime.sharded_model import ShardedModel

_NO_LOADER_LEFT = sys.maxsize


class LoggedMetrics:
    """For one Trainer call."""

    def __init__(
        self, trainer: Trainer, sharded: ShardedModel, loaders: Loaders, has_windows: bool
    ) -> None:
        self._trainer, self._sharded, self._loaders = trainer, sharded, loaders
        self._ranks, self._lockstep = sharded.mesh.distinct_batches, sharded.lockstep
        self._awaits_first_step = True
        self._position = (0, 0)  # in an evaluation: the loader, and its batches so far
        self._repeat = contextlib.ExitStack()
        self.samples: int | None = None  # of the current batch, if known
        is_divided = self._ranks.size > 1 or has_windows
        self._values = LoggedValues(trainer, sharded) if is_divided else None
        if self._values is not None:
            loaders.on_fetch_in_step = self._note_fetch
            upstream.around_batches(trainer, self._begin_batch, self._end_batch)
            upstream.around_epoch_metrics(trainer, self._end_batches, self._agree)
            upstream.around_ends_of_loaders(trainer, self._end_loaders_in_order)
            upstream.after_each_optimization(trainer, self._show_global_loss)

    def teardown(self) -> None:
        """Undo what a batch that has failed left on the metrics."""
        self._repeat.close()

    def begin_loop(self) -> None:
        """Look for new torchmetrics objects again, around the next step. A collective."""
        self._awaits_first_step, self._position = True, (0, 0)
        if self._values is not None and not self._trainer.training:
            self._values.begin_loop()
            self._exchange(Label.EVALUATION_LOGS)

    def open_window(self) -> None:
        """Note that the next training step is the first of a `global_batch_size`."""
        assert self._values is not None
        self._values.open_window()

    def run_step(self, step: Callable[[], Any]) -> Any:
        """Run a step. Hooks before a loop's first one, and that step, make metrics too."""
        is_first, self._awaits_first_step = self._awaits_first_step, False
        if is_first:
            self._find_metrics()
        output = step()
        if is_first:
            self._find_metrics()
        return output

    def _note_fetch(self, samples: int) -> None:
        """A step with a `dataloader_iter` takes its batches itself."""
        assert self._values is not None
        if self._lockstep.in_step and upstream.steps_fetch_for_themselves(self._trainer):
            self._repeat.close()
            self._note_samples(self._trainer.fit_loop.epoch_loop.total_batch_idx, samples)

    def _find_metrics(self) -> list[Metric]:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        return sync_metrics_over_data(owners, self._sharded.syncs)

    # Batches.

    def _begin_batch(self, batch: Any, loader_index: int | None) -> None:
        assert self._values is not None
        loop = self._trainer.fit_loop.epoch_loop
        if self._trainer.training:
            index, samples = loop.total_batch_idx, self._loaders.samples_in_training()
            if loop.batch_idx == 0:
                self._values.begin_loop()
        else:
            index, samples = self._in_evaluation(batch, loader_index)
        self._note_samples(index, count_samples(batch) if samples is None else samples)

    def _note_samples(self, index: int, samples: int) -> None:
        assert self._values is not None
        self.samples = self._sharded.batch.samples = samples
        self._values.begin_batch(index, samples)
        if not samples:
            self._repeat.enter_context(ignoring_updates(self._find_metrics()))

    def _in_evaluation(self, batch: Any, loader_index: int | None) -> tuple[int, int | None]:
        """Return the index of the global batch, and this rank's samples."""
        trainer, route = self._trainer, loader_index or 0
        index = self._position[1] if self._position[0] == route else 0
        self._position = route, index + 1
        self._sharded.syncs.loader = route  # also for the batch's hooks
        loaders = rank_loaders(
            trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        )
        loaders = loaders if loader_index is None else loaders[route : route + 1]
        if not loaders:
            return index, None
        if all(map(self._repeats, loaders)) and not self._sharded.syncs.has_all_data:
            return index, 0
        first = loaders[0]
        index = index if first.batches is None else first.batches.global_batch_of(index)
        return index, count_samples(batch, batch_size_of(first))

    def _repeats(self, loader: RankLoader) -> bool:
        is_on_every_rank = loader.batches is not None and loader.batches.is_on_every_rank
        return loader.context.is_spare or (is_on_every_rank and self._ranks.rank > 0)

    def _end_batch(self) -> None:
        assert self._values is not None
        self._repeat.close()
        self._values.end_batch()
        if self._trainer.training and self._reads_step_values():
            self._exchange(Label.BATCH_END)

    def _reads_step_values(self) -> bool:
        """Whether a logger or a scheduler is about to read what a hook may have logged."""
        trainer, every = self._trainer, self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        configs = trainer.lr_scheduler_configs
        is_monitored = any(each.reduce_on_plateau and each.interval == "step" for each in configs)
        return is_monitored or (every > 0 and (upstream.stepped_batches(trainer) + 1) % every == 0)

    def _exchange(self, label: str) -> None:
        self._sharded.batch.exchange_logs(partial(self._lockstep.barrier, label, among=Among.DATA))

    def _show_global_loss(self, outputs: dict[str, Any]) -> None:
        """Callbacks such as `LearningRateFinder` go by it."""
        if "loss" in outputs and not self._sharded.batch.window.is_empty:
            outputs["loss"].copy_(self._sharded.batch.window.loss())
        elif "loss" in outputs and (latest := self._sharded.batch.latest_loss) is not None:
            window = self._trainer.accumulate_grad_batches
            outputs["loss"].copy_(latest[1] if window == 1 else latest[1] / window)

    # Epochs.

    def _end_batches(self) -> None:
        self._sharded.syncs.loader = None
        self._agree()
        kinds = EarlyStopping, Checkpoint
        monitors = [each for each in self._trainer.callbacks if isinstance(each, kinds)]  # type: ignore[attr-defined]
        if self._trainer.training and monitors:
            _once_before(monitors[0], "on_train_epoch_end", self._agree)

    def _agree(self) -> None:
        """A rank that did not log a torchmetrics object takes part in its sync with no samples."""
        if self._awaits_first_step:  # This rank has had no batch.
            self._find_metrics()
        own = upstream.metrics_awaiting_sync(self._trainer)
        checksum = zlib.crc32(repr(list(own)).encode())
        barrier = partial(self._lockstep.barrier, Label.EPOCH_END, checksum, Among.DATA)
        if not self._sharded.batch.exchange_logs(barrier):
            everyone = gather_objects(own, self._ranks.control)
            wanted = {key: description for each in everyone for key, description in each.items()}
            upstream.await_sync_of(self._trainer, wanted)

    def _end_loaders_in_order(self, own: int | None, end_loader: Callable[[int], None]) -> None:
        """`own` is the loader that this rank has finished, or None at the end of the loop."""
        wanted = _NO_LOADER_LEFT if own is None else own
        while True:
            first = wanted
            checksum = zlib.crc32(repr(own).encode())
            if not self._lockstep.barrier(Label.LOADER_END, checksum, Among.DATA):
                first, _ = extremes(wanted, self._ranks.control)
            if first != _NO_LOADER_LEFT:
                end_loader(first)
            if first == wanted:
                return


def _once_before(callback: object, hook: str, action: Callable[[], None]) -> None:
    """Lightning calls the strategy nowhere between the module's hook and the monitors'."""
    attributes, original = vars(callback), getattr(callback, hook)
    own = {hook: attributes[hook]} if hook in attributes else {}

    def once(*args: Any) -> Any:
        del attributes[hook]
        attributes.update(own)
        action()
        return original(*args)

    attributes[hook] = once
