"""Dealing a dataset's samples out to the data-parallel ranks."""

import copy
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_sharded.comm.rng import isolated_rng


def _is_strided(sampler: object) -> bool:
    """Whether it deals out the samples of one order, which is the same for any number of ranks."""
    kind = type(sampler)
    is_lightnings = kind.__module__.endswith("fabric.utilities.distributed")
    return kind is DistributedSampler or (
        is_lightnings and kind.__name__ == "DistributedSamplerWrapper"
    )


def _drawing_alike(sampler: Any) -> AbstractContextManager[None]:
    """A sampler that Lightning wraps may draw its order from each rank's own global generator."""
    return isolated_rng(torch.device("cpu"), zlib.crc32(f"{sampler.seed} {sampler.epoch}".encode()))


class SeededBatches(BatchSampler):
    """Batches whose order is drawn alike on all ranks, whatever their generators hold."""

    def __iter__(self) -> Iterator[list[int]]:
        with _drawing_alike(self.sampler):
            batches = list(super().__iter__())
        yield from batches


def strided_batch_sampler(loader: object, ranks: int) -> Any | None:
    """Return the loader's batch sampler if we know how it divides samples, or else None."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    sampler = getattr(batches, "sampler", None)
    known = type(batches) in (BatchSampler, SeededBatches) and _is_strided(sampler)
    return batches if known and sampler.num_replicas == ranks else None  # type: ignore[union-attr]


def global_order(sampler: Any) -> list[int]:
    """Return the indices of this epoch, in the order that one device would take them."""
    alone = copy.copy(sampler)
    alone.num_replicas, alone.rank = 1, 0
    alone.num_samples = alone.total_size = len(sampler.dataset)
    with _drawing_alike(sampler):
        return list(alone)


def even_batch_count(samples: int, batch_size: int, ranks: int, rank: int) -> int:
    """Return a rank's number of batches: equal on all, unless there are too few samples."""
    return min(math.ceil(samples / (batch_size * ranks)), len(range(rank, samples, ranks)))


def even_batches(
    order: Sequence[int], batch_size: int, ranks: int, rank: int
) -> Iterator[list[int]]:
    """Yield a rank's batches with no padding. The last ones shrink, so that no rank runs out."""
    own = list(order[rank::ranks])
    start = 0
    for later in reversed(range(even_batch_count(len(order), batch_size, ranks, rank))):
        end = min(start + batch_size, len(own) - later)
        yield own[start:end]
        start = end


class EvaluationBatches(Iterable[list[int]]):
    """A batch sampler that gives each sample to one rank, and repeats none."""

    def __init__(self, batches: Any) -> None:
        self.sampler: Any = batches.sampler
        self.batch_size = batches.batch_size

        # Lightning allows no rank an empty loader, so each runs all of so small a dataset.
        self.on_every_rank = len(self.sampler.dataset) < self.sampler.num_replicas

    def _shape(self) -> tuple[int, int, int]:
        if self.on_every_rank:
            return self.batch_size, 1, 0
        return self.batch_size, self.sampler.num_replicas, self.sampler.rank

    def __iter__(self) -> Iterator[list[int]]:
        return even_batches(global_order(self.sampler), *self._shape())

    def __len__(self) -> int:
        return even_batch_count(len(self.sampler.dataset), *self._shape())


class ResumedBatches(Iterable[list[int]]):
    """The rest of one epoch, and then whole epochs. Its length is that of a whole one."""

    def __init__(self, batches: Any, epoch: int, seen: int, same_split: bool) -> None:
        self.sampler: Any = batches.sampler
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self._whole, self._epoch, self._seen = batches, epoch, seen
        self._same_split = same_split

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[list[int]]:
        yield from self.remainder() if self.sampler.epoch == self._epoch else self._whole

    def remainder(self) -> list[list[int]]:
        """Return this rank's batches of the rest of the resumed epoch."""
        ranks, rank, size = self.sampler.num_replicas, self.sampler.rank, self.batch_size
        if self._same_split:  # just as the run would have gone on, with its padding
            return list(self._whole)[self._seen // (size * ranks) :]
        order = global_order(self.sampler)
        rest = order[self._seen :]
        if self.drop_last:
            rest = rest[: len(rest) - len(rest) % (size * ranks)]
        # Training needs as many batches on each rank. Only where that forces it, a sample repeats.
        shortfall = math.ceil(len(rest) / (size * ranks)) * ranks - len(rest)
        return list(even_batches(rest + (order * ranks)[: max(shortfall, 0)], size, ranks, rank))


def batch_size_of(loader: object) -> int | None:
    """Return the loader's batch size, or None if it has none that we can see."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


class BatchesInTurn:
    """The batches that one device has, dealt out in turn, so that they can be put in order."""

    def __init__(self, batches: Any, ranks: int, rank: int) -> None:
        self._batches, self._ranks, self._rank = batches, ranks, rank
        # A rank with no batch repeats the first, since Lightning allows it no empty loader.
        self.is_spare = 0 < len(batches) <= rank

    def __iter__(self) -> Iterator[Any]:
        if self.is_spare:
            return islice(self._batches, 1)
        return islice(self._batches, self._rank, None, self._ranks)

    def __len__(self) -> int:
        if self.is_spare:
            return 1
        return len(range(self._rank, len(self._batches), self._ranks))
