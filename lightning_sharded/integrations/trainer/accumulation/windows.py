"""Setting the accumulation from `global_batch_size`, and what Lightning counts in batches.

A *window* is the micro-batches of one optimizer step. It stands for one batch of one device, so
limits and intervals count windows.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor
from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn
from lightning.pytorch.utilities.data import sized_len
from torch import nn

from lightning_sharded.batch.window import Window
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.integrations.trainer.accumulation import upstream
from lightning_sharded.integrations.trainer.savers import savers_of
from lightning_sharded.integrations.trainer.upstream import steps_fetch_for_themselves
from lightning_sharded.runtime.checks.optimizers import require_same_settings
from lightning_sharded.runtime.options.global_batch_size import accumulation_for

_NEVER = sys.maxsize  # as an interval
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Windows:
    """For one fit with a `global_batch_size`.

    Args:
        on_loaders: Called with each new set of training loaders, once `size` is known.
    """

    def __init__(
        self,
        trainer: Trainer,
        mesh: Mesh,
        samples: int,
        on_loaders: Callable[[list[RankLoader]], None],
    ) -> None:
        self._trainer: Any = trainer
        self._mesh, self._samples, self._on_loaders = mesh, samples, on_loaders
        self.size = 1  # in micro-batches
        self._has_trained = False  # Until then, a save has the position that was loaded.
        self._stop_waits = False  # for the end of the window
        self._given: int | None = None  # the Trainer's own `accumulate_grad_batches`
        self._frequencies: list[tuple[Any, int]] = []  # of the schedulers that skip steps
        self._changes = contextlib.ExitStack()
        self._changes.enter_context(upstream.before_loaders_start(trainer, self._take_loaders))

    def teardown(self) -> None:
        """Leave the Trainer as it was."""
        self._changes.close()

    def note_in(self, position: dict[str, Any] | None) -> None:
        """Complete a position that is being saved. After a fit, the Trainer no longer tells."""
        if position is not None and self._has_trained:
            position.update(accumulate=self.size, global_batch_size=self._samples)

    def _take_loaders(self, combined: CombinedLoader) -> None:
        """A collective."""
        trainer, loaders = self._trainer, combined.flattened
        if self._given is None:
            self._given = trainer.accumulate_grad_batches
            self._changes.callback(setattr, trainer, "accumulate_grad_batches", self._given)
        sizes = [batch_size_of(loader) for loader in loaders]
        own = {"global_batch_size": self._samples, "batch_size": sizes}
        require_same_settings("training", own, self._mesh)
        _require_automatic_accumulation(trainer)
        if not all(sizes):
            raise ValueError(
                "global_batch_size needs the batch size of each training loader, and "
                f"{type(loaders[sizes.index(None)].original).__name__} shows none. Let a "
                "DataLoader make the batches, with batch_size=..., or give your batch sampler a "
                "batch_size attribute. If the batches vary in size, use accumulate_grad_batches."
            )
        ranks, batch_size = self._mesh.distinct_batches.size, sum(filter(None, sizes))
        self.size = accumulation_for(self._samples, batch_size, ranks, self._given)
        trainer.accumulate_grad_batches = self.size
        for loader in loaders:
            loader.context.window = self.size
        _require_loaders_end_alike(loaders, self.size)
        combined.limits = [self._limit_of(loader) for loader in loaders]
        self._on_loaders(loaders)

    def _limit_of(self, loader: RankLoader) -> int | float:
        """Return the micro-batches that an epoch takes from the loader."""
        length, limit = sized_len(loader), self._trainer.limit_train_batches
        if length is None:
            return limit * self.size if isinstance(limit, int) else math.inf
        if getattr(loader, "drop_last", False):
            length -= length % self.size
        if isinstance(limit, float):
            limit = max(int(math.ceil(length / self.size) * limit), 1)
        return min(length, int(limit) * self.size)

    def start(self) -> None:
        """Take over the Trainer's intervals, as training starts."""
        trainer, changes = self._trainer, self._changes
        if steps_fetch_for_themselves(trainer):
            raise ValueError(
                "global_batch_size cannot count the batches that a training_step takes from its "
                "dataloader_iter. Let the step take one batch, or leave the option out."
            )
        self._require_validation_in_epoch()
        changes.enter_context(upstream.around_choice_to_validate(trainer, self._validates))
        changes.callback(setattr, trainer, "val_check_batch", trainer.val_check_batch)
        for saver in savers_of(trainer):
            changes.enter_context(upstream.wrapping(saver, "on_train_batch_end", _once))
        for each in trainer.callbacks:
            if isinstance(each, LearningRateMonitor):
                changes.enter_context(upstream.wrapping(each, "on_train_batch_start", _once))
        known = [config for config, _ in self._frequencies]
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency > 1 and config not in known:
                self._frequencies.append((config, config.frequency))
                changes.callback(setattr, config, "frequency", config.frequency)
        modules = trainer.lightning_module.modules()
        if self.size > 1 and any(isinstance(m, _BATCH_NORMS) and m.training for m in modules):
            rank_zero_warn(
                "BatchNorm takes its statistics from each micro-batch, so its results depend on "
                f"the {self.size} that global_batch_size accumulates here. For one device's, use a "
                "batch_size that needs no accumulation."
            )

    def on_batch(self) -> None:
        """Note that a training batch starts. Lightning counts a scheduler's frequency in those."""
        self._has_trained = True
        for config, frequency in self._frequencies:
            config.frequency = 1 if self._begun_in_epoch() % frequency == 0 else _NEVER

    def last_closure(self, closure: Callable[[], Any], window: Window) -> Callable[[], Any]:
        """Return the optimizer's closure, which runs only the last micro-batch of the window."""
        calls = itertools.count()

        def run() -> Any:
            if next(calls):
                raise ValueError(
                    "This optimizer computes the loss again within a step, as LBFGS does, and "
                    f"would see only the last of the {self.size} micro-batches that "
                    "global_batch_size accumulates here. Use a batch_size that needs no "
                    "accumulation."
                )
            loss = closure()
            # After None, a gradient scaler would skip the step, with the earlier micro-batches.
            return window.loss() if loss is None and not window.is_empty else loss

        return run if self.size > 1 else closure

    def _begun_in_epoch(self) -> int:
        return math.ceil((int(self._trainer.fit_loop.epoch_loop.batch_idx) + 1) / self.size)

    def _validates(self, lightnings_choice: Callable[[Any], bool], fetcher: Any) -> bool:
        trainer = self._trainer
        stops = trainer.should_stop or self._stop_waits
        if upstream.is_inside_window(trainer):
            trainer.should_stop, self._stop_waits = False, stops
            return False
        trainer.should_stop, self._stop_waits = stops, False
        if trainer.val_check_batch is not None:  # None is for an interval of time.
            trainer.val_check_batch = 1 if self._is_validation_due() else _NEVER
        return lightnings_choice(fetcher)

    def _is_validation_due(self) -> bool:
        trainer = self._trainer
        interval, batches = trainer.val_check_interval, trainer.num_training_batches
        if isinstance(interval, float):
            if interval == 1:
                is_last = trainer.fit_loop.epoch_loop.batch_idx + 1 == batches
                return bool(is_last or trainer.is_last_batch)
            interval = max(int(math.ceil(batches / self.size) * interval), 1)
        spans_epochs = trainer.check_val_every_n_epoch is None
        return bool(
            (trainer.global_step if spans_epochs else self._begun_in_epoch()) % interval == 0
        )

    def _require_validation_in_epoch(self) -> None:
        """Lightning makes the same check in micro-batches."""
        trainer = self._trainer
        interval, batches = trainer.val_check_interval, trainer.num_training_batches
        is_by_epoch = trainer.check_val_every_n_epoch is not None and trainer.enable_validation
        is_count = isinstance(interval, int) and trainer.val_check_batch is not None
        if is_by_epoch and is_count and (interval - 1) * self.size >= batches:
            raise ValueError(
                f"With global_batch_size, val_check_interval={interval} counts optimizer steps, "
                f"and an epoch has only {math.ceil(batches / self.size)}. Lower it, or count "
                "across epochs with check_val_every_n_epoch=None."
            )


def _once(hook: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Call the hook for a window's last micro-batch only. A checkpoint holds no gradients."""
    if not upstream.is_inside_window(trainer):
        hook(trainer, *args, **kwargs)


def _require_automatic_accumulation(trainer: Any) -> None:
    if not trainer.lightning_module.automatic_optimization:
        raise ValueError(
            "global_batch_size needs automatic optimization, since with manual optimization your "
            "training_step decides when to step. Leave it out, and step once in every "
            'global batch / (batch_size x self.device_mesh["data_parallel"].size()) batches.'
        )
    if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
        raise ValueError(
            "GradientAccumulationScheduler changes the samples of an optimizer step, which "
            "global_batch_size fixes. Remove one of them."
        )


def _require_loaders_end_alike(loaders: list[RankLoader], size: int) -> None:
    """Beside other loaders' batches, a short window's samples would depend on the layout."""
    samplers = [each.batches for each in loaders if each.batches and each.batches.is_sized]
    windows = [each.item_count / (each.items_per_step * size) for each in samplers]
    is_short = [
        count % 1 and not each.drop_last for count, each in zip(windows, samplers, strict=True)
    ]
    if any(is_short) and len(set(zip(windows, is_short, strict=True))) > 1:
        raise ValueError(
            "With global_batch_size, training loaders of different lengths must end on a whole "
            "optimizer step, or its samples would depend on the number of ranks. Give them "
            "drop_last=True."
        )
