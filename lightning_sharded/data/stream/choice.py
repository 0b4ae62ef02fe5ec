"""Choosing how to read the user's loader: which source it has, and with which settings."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from lightning_sharded.comm.mesh import Axis
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.data.stream.hugging_face import HuggingFaceSource
from lightning_sharded.data.stream.litdata import LitDataSource
from lightning_sharded.data.stream.reader import Reader
from lightning_sharded.data.stream.sources import Source, has_state
from lightning_sharded.data.stream.upstream import is_instance, set_litdata_ranks

# The loaders that add nothing but a state to what torch's does, by the module of their `__iter__`.
_KNOWN_LOADERS = (
    DataLoader.__module__,
    "torchdata.stateful_dataloader.stateful_dataloader",
    "litdata.streaming.dataloader",
)
_FOR_WORKERS = ("multiprocessing_context", "prefetch_factor", "persistent_workers")


class Settings:
    """Those of the user's loader, as they are at each pass.

    Args:
        loader: None if the source is a loader of another kind, which makes its own batches.
    """

    def __init__(self, source: Source, loader: DataLoader[Any] | None, drops_last: bool) -> None:
        self.source, self._loader, self.drops_last = source, loader, drops_last

    @property
    def batch_size(self) -> int | None:
        """The samples of a batch, or None if the source gives batches."""
        return batch_size_of(self._loader)

    @property
    def workers(self) -> int:
        """The number of worker processes."""
        return getattr(self._loader, "num_workers", 0)

    @property
    def is_persistent(self) -> bool:
        """Whether the workers outlive a pass."""
        return getattr(self._loader, "persistent_workers", False)

    @property
    def generator(self) -> torch.Generator | None:
        """What the workers' seeds are drawn from, if not the global one."""
        return getattr(self._loader, "generator", None)

    @property
    def worker_init(self) -> Any:
        """The user's `worker_init_fn`."""
        return getattr(self._loader, "worker_init_fn", None)

    @property
    def collate(self) -> Callable[[Any], Any]:
        """The user's `collate_fn`, without the wrapper that only LitData's loader can unpack."""
        collate: Any = getattr(self._loader, "collate_fn", _unchanged)
        is_wrapped = is_instance(
            collate, "litdata.streaming.dataloader", "StreamingDataLoaderCollateFn"
        )
        return collate.collate_fn if is_wrapped else collate

    def loader_of(self, reader: Reader, worker_init: Callable[[int], None]) -> DataLoader[Any]:
        """Return a loader that runs the reader in as many workers as its position has."""
        names = ["pin_memory", "generator"] if self._loader is not None else []
        if reader.start.workers and self.workers:
            names += _FOR_WORKERS
            names += [] if reader.start.cursors else ["timeout"]  # A replay may take long.
        return DataLoader(
            reader,
            batch_size=None,
            num_workers=reader.start.workers,
            collate_fn=_unchanged,
            worker_init_fn=worker_init,
            **{name: getattr(self._loader, name) for name in names},
        )


def _unchanged(batch: Any) -> Any:
    return batch


def settings_of(loader: Any, ranks: Axis, as_it_is: Iterable[Any]) -> Settings | None:
    """Return how to read a stream, or None if only the loader itself can keep its position.

    Args:
        as_it_is: What to iterate for the batches of a loader that we cannot look into.
    """
    dataset: Any = getattr(loader, "dataset", None)
    is_known = isinstance(loader, DataLoader) and type(loader).__iter__.__module__ in _KNOWN_LOADERS
    if is_known and is_instance(dataset, "datasets", "IterableDataset"):
        has_length = hasattr(dataset, "__len__") or type(loader).__len__ is not DataLoader.__len__
        return Settings(HuggingFaceSource(dataset, ranks, has_length), loader, loader.drop_last)
    if is_known and is_instance(dataset, "litdata", "StreamingDataset"):
        drops_last = loader.drop_last or _was_asked_to_drop_last(dataset)
        return Settings(LitDataSource(dataset, ranks), loader, drops_last)
    is_plain = isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe)
    if is_known and is_plain and not _is_of_litdata(dataset):
        return Settings(Source(dataset), loader, loader.drop_last)
    return None if has_state(loader) else Settings(Source(as_it_is), None, False)


def _is_of_litdata(dataset: Any) -> bool:
    return any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__)


def _was_asked_to_drop_last(dataset: Any) -> bool:
    """LitData turns `drop_last` on by itself in a job of several ranks."""
    return bool(dataset.drop_last and dataset.distributed_env.world_size == 1)


def load_own_state(holder: Any, state: Any, ranks: Axis) -> None:
    """For a loader that runs as it is. LitData's checks the state against the job's size."""
    size = {"WORLD_SIZE": str(ranks.size)} if _is_of_litdata(holder) else {}
    with mock.patch.dict(os.environ, size) if size else contextlib.nullcontext():
        holder.load_state_dict(state)


def divide_litdata(loader: Any, ranks: Axis, is_evaluated: bool) -> bool:
    """Have LitData divide by data-parallel and not by global rank. Return whether it is LitData."""
    dataset: Any = getattr(loader, "dataset", None)
    if is_evaluated and is_instance(dataset, "litdata", "StreamingDataset"):
        dataset.drop_last = _was_asked_to_drop_last(dataset)
    if _is_of_litdata(dataset):
        set_litdata_ranks(dataset, ranks.rank, ranks.size)
    return _is_of_litdata(dataset)
