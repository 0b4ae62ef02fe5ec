"""Epoch metrics that only some ranks have logged, as when a rank gets no validation batch.

Lightning syncs each rank's metrics in the order of their first `self.log`, and at the end of each
loader that gave it a batch. Here the ranks first agree on both.
"""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterator

from lightning.pytorch import Trainer

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.runtime.syncs import sync_metrics_over_data

_NO_LOADER_LEFT = sys.maxsize


class LoggedMetrics:
    """For one Trainer call."""

    def __init__(self, trainer: Trainer, sharded: ShardedModel) -> None:
        self._trainer, self._syncs = trainer, sharded.syncs
        self._ranks, self._lockstep = sharded.mesh.distinct_batches, sharded.lockstep
        self._awaits_first_step = True
        if self._ranks.size > 1:
            upstream.before_epoch_metrics(trainer, self._add_missing)
            upstream.around_ends_of_loaders(trainer, self._end_loaders_in_order)

    def begin_loop(self) -> None:
        """Look for new torchmetrics objects again, around the next step."""
        self._awaits_first_step = True

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surround a step. Hooks before a loop's first one, and that step, make metrics too."""
        is_first, self._awaits_first_step = self._awaits_first_step, False
        if is_first:
            self._find_metrics()
        yield
        if is_first:
            self._find_metrics()

    def _find_metrics(self) -> None:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        sync_metrics_over_data(owners, self._syncs)

    def _add_missing(self) -> None:
        """A rank that did not log a metric takes part in its sync with no samples."""
        if self._awaits_first_step:  # This rank has had no batch.
            self._find_metrics()
        own = upstream.metrics_awaiting_sync(self._trainer)
        fingerprint = zlib.crc32(repr(list(own)).encode())
        if not self._lockstep.meet("the end of an epoch", with_peers=False, value=fingerprint):
            everyone = gather_objects(own, self._ranks.control)
            wanted = {key: description for each in everyone for key, description in each.items()}
            upstream.await_sync_of(self._trainer, wanted)

    def _end_loaders_in_order(self, own: int | None, end_loader: Callable[[int], None]) -> None:
        """`own` is the loader that this rank has finished, or None at the end of the loop."""
        wanted = _NO_LOADER_LEFT if own is None else own
        while True:
            first = wanted
            if not self._lockstep.meet(
                "the end of a loader", False, zlib.crc32(repr(own).encode())
            ):
                first, _ = extremes(wanted, self._ranks.control)
            if first != _NO_LOADER_LEFT:
                end_loader(first)
            if first == wanted:
                return
