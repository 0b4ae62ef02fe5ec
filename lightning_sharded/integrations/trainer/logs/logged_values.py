"""The numbers that `self.log` gets, which become those of the global batch.

A call logs this rank's own value for now, and keeps it. At the next exchange, all ranks take that
back and log the global value instead. So no rank waits in `self.log`, and all log the same keys.

| Logged                          | Exchanged                                                  |
|---------------------------------|------------------------------------------------------------|
| In `training_step`              | With the loss, or else at the end of the step              |
| Later in a training batch       | With the next loss, or before a logger or scheduler reads it |
| In an evaluation's batches      | At the end of the loader                                   |
| At the start or end of an epoch | Before the callbacks that monitor it                       |

With a `global_batch_size`, what `training_step` logs is that of the accumulation window so far.
"""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_sharded.batch.combine import all_equal, column, global_value
from lightning_sharded.batch.exchange import BATCH_SIZE, SAMPLES, VALUE, Parts, Scalar
from lightning_sharded.batch.window import joined
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.runtime.sharded_model import ShardedModel

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class _Label(NamedTuple):
    """Equal for the calls that one device makes as one."""

    call: upstream.LogCall
    batch: int | None  # the global one, or None between batches
    occurrence: int
    dtype: torch.dtype
    is_synced: bool  # by `sync_dist`
    is_metric: bool  # It is the step's value of a torchmetrics object.


class LoggedValues:
    """For one Trainer call, with several data-parallel ranks or a `global_batch_size`."""

    def __init__(self, trainer: Trainer, sharded: ShardedModel) -> None:
        self._trainer, self._sharded = trainer, sharded
        self._pending: list[Scalar] = []
        self._earlier: dict[tuple[int, str], Any] = {}  # the states before this rank's own values
        self._occurrences = Counter[upstream.LogCall]()
        self._batch: int | None = None
        self._samples = 0  # of that batch
        self._seen = Counter[bool]()  # the samples of the current training epoch, and evaluation
        self._window: dict[_Label, list[Parts]] = {}
        self._before_window: dict[upstream.LogCall, Any] = {}  # the states of those results
        upstream.around_log(trainer, self._log)
        sharded.batch.logs = self

    def begin_loop(self) -> None:
        """Note that a training epoch or an evaluation starts."""
        del self._seen[self._trainer.training]

    def begin_batch(self, index: int, samples: int) -> None:
        """Note that this rank has so many samples of the global batch with this index."""
        self._batch, self._samples = index, samples
        self._seen[self._trainer.training] += samples
        self._occurrences.clear()

    def open_window(self) -> None:
        """Note that the next training step is the first of an accumulation window."""
        self._window, self._before_window = {}, {}

    def end_batch(self) -> None:
        """Note that the batch's last hook has run."""
        self._batch = None
        self._occurrences.clear()

    @torch.compiler.disable
    def _log(
        self,
        call: upstream.LogCall,
        value: Tensor | Metric,
        batch_size: int | None,
        is_synced: bool,
    ) -> None:
        sharded, trainer = self._sharded, self._trainer
        formula = sharded.batch.tracer.formula_of(value)
        with sharded.batch.watch.switched(False):
            if sharded.syncs.has_all_data:
                upstream.log(trainer, call, value, batch_size)
                return
            is_metric = isinstance(value, Metric)
            if call.on_epoch and not is_metric:
                self._earlier.setdefault(
                    (call.loop, call.key), upstream.logged_state(trainer, call)
                )
            size = upstream.log(trainer, call, value, batch_size)
            own = upstream.step_value(trainer, call) if isinstance(value, Metric) else value
            is_in_batch = self._batch is not None
            if own is None or (is_in_batch and not self._samples):
                return
            dtype = torch.float64 if own.dtype == torch.float64 else torch.float32
            occurrence = self._occurrences[call]
            self._occurrences[call] += 1
            label = _Label(call, self._batch, occurrence, dtype, is_synced, is_metric)
            scalar = sharded.batch.scalar(label, own, formula if is_in_batch else None, size)
            # What a hook logs after a loop mostly sums up that rank's batches.
            samples = self._samples if is_in_batch else self._seen.get(trainer.training, 1)
            scalar.row[SAMPLES] = samples
            if call.on_epoch or trainer.training:
                self._pending.append(scalar)
            if is_synced and not is_metric and self._is_needed_now(call):
                parts = sharded.syncs.parts_of(scalar, is_optional=True)
                upstream.show_value(trainer, call, _combined(label, parts)[0])

    def _is_needed_now(self, call: upstream.LogCall) -> bool:
        """Whether code may read a value with `sync_dist` before the next exchange."""
        is_automatic = self._trainer.lightning_module.automatic_optimization
        comes_with_loss = call.hook == "training_step" and is_automatic
        return self._batch is None or (call.on_step and not comes_with_loss)

    def take_pending(self) -> list[Scalar]:
        """Return this rank's values since the last exchange."""
        pending, self._pending = self._pending, []
        return pending

    def receive(self, values: dict[Hashable, list[Parts]]) -> None:
        """Log all ranks' values in place of this one's."""
        for (loop, key), state in self._earlier.items():
            upstream.restore_logged_state(self._trainer, loop, key, state)
        self._earlier = {}
        if self._sharded.batch.window.size > 1:
            values = self._with_window(values)
        for label, groups in values.items():
            assert isinstance(label, _Label)
            value, batch_size = _combined(label, groups)
            is_new = upstream.logged_state(self._trainer, label.call) is None
            if (label.call.on_epoch or is_new) and not label.is_metric:
                upstream.log(self._trainer, label.call, value, batch_size)
            if label.call.on_step:
                upstream.show_value(self._trainer, label.call, value)

    def _with_window(self, values: dict[Any, list[Parts]]) -> dict[Any, list[Parts]]:
        """Put the window's values in place of a micro-batch's, and take back its earlier ones."""
        others = {
            label: each for label, each in values.items() if label.call.hook != "training_step"
        }
        if len(others) == len(values):
            return values
        for label in (label for label in values if label not in others):
            call, in_window = label.call, label._replace(batch=0)
            self._window[in_window] = joined([*self._window.get(in_window, []), *values[label]])
            if call.on_epoch and not label.is_metric:
                self._before_window.setdefault(call, upstream.logged_state(self._trainer, call))
        for call, state in self._before_window.items():
            if upstream.logged_state(self._trainer, call) is not None:
                upstream.restore_logged_state(self._trainer, call.loop, call.key, state)
        return self._window | others


def _combined(label: _Label, groups: list[Parts]) -> tuple[Tensor, Tensor]:
    """Return one device's value, and the batch size by which its epoch's mean weighs it."""
    own = partial(column, groups)
    values, sizes = own(VALUE), own(BATCH_SIZE)
    # `reduce_fx` is for the batches of an epoch. Each batch still has one mean, or one ratio.
    is_mean = any(term.is_counted for parts in groups for term in parts.description.terms)
    if (reduce := _REDUCTIONS.get(label.call.reduction)) is None or label.is_metric or is_mean:
        # A `batch_size` that differs between the ranks is the user's own count of items.
        value = global_value(groups, torch.where(all_equal(sizes), own(SAMPLES), sizes))
        keeps_equal = not any(parts.description.is_total for parts in groups)
    else:
        value = reduce(values)
        keeps_equal = label.batch is None and not label.is_synced  # It may be a global sum already.
    if keeps_equal:
        value = torch.where(all_equal(values), values[0], value)
    return value.to(label.dtype), sizes.sum().to(label.dtype)
