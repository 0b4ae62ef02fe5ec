"""Epoch metrics that only some ranks have logged, as when a rank gets no validation batch.

Lightning syncs each rank's metrics in the order of their first `self.log`, and at the end of each
loader that gave it a batch. Here the ranks first agree on both.
"""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.integrations.trainer import upstream

_NO_LOADER_LEFT = sys.maxsize


class LoggedMetrics:
    """For one Trainer call."""

    def __init__(
        self, trainer: Trainer, mesh: Mesh, lockstep: Lockstep, before_sync: Callable[[], None]
    ) -> None:
        self._before_sync = before_sync
        self._trainer, self._dp, self._lockstep = trainer, mesh.dp, lockstep
        if mesh.dp.size > 1:
            upstream.before_epoch_metrics(trainer, self._add_missing)
            upstream.around_ends_of_loaders(trainer, self._end_loaders_in_order)

    def _add_missing(self) -> None:
        """A rank that did not log a metric takes part in its sync with no samples."""
        self._before_sync()
        own = upstream.metrics_awaiting_sync(self._trainer)
        fingerprint = zlib.crc32(repr(list(own)).encode())
        if not self._lockstep.meet("the end of an epoch", with_peers=False, value=fingerprint):
            everyone = gather_objects(own, self._dp.control)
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
                first, _ = extremes(wanted, self._dp.control)
            if first != _NO_LOADER_LEFT:
                end_loader(first)
            if first == wanted:
                return


class _NoBatches:
    """Lightning skips the loop, or raises, on a rank whose loaders say that they are empty."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def even_if_empty(loader: Any, length: int | None, mesh: Mesh, lockstep: Lockstep) -> Any:
    """An evaluation loader that runs its loop, if that of any rank does. A collective."""
    if length is None or lockstep.meet("a new loader", with_peers=False, value=length == 0):
        return loader
    _, longest = extremes(length, mesh.dp.control)
    return loader if length else _NoBatches(longest)
