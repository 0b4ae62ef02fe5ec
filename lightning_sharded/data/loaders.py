"""Changes to a `DataLoader`, so that peers load alike and each sample counts once."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.data.samplers import EvaluationBatches, SeededBatches, strided_batch_sampler
from lightning_sharded.data.upstream import loader_with


def with_shared_randomness(
    loader: DataLoader[Any], mesh: Mesh, interrupts_training: bool
) -> DataLoader[Any]:
    """Return a copy that draws its order and its workers' seeds alike on tensor-parallel peers.

    A loader with workers gets a generator that nothing else draws from. So does one that
    `interrupts_training`: each pass over it draws a seed, and a resume may skip a pass.
    """
    changes: dict[str, Any] = {}
    if loader.generator is None and (loader.num_workers or interrupts_training):
        changes["generator"] = OwnGenerator()
        changes["generator"].start_epoch(0)
    batches = strided_batch_sampler(loader, mesh.distinct_batches.size)
    if batches is not None and type(batches.sampler) is not DistributedSampler:
        changes["batch_sampler"] = SeededBatches(
            batches.sampler, batches.batch_size, batches.drop_last
        )
    return loader_with(loader, **changes)


class OwnGenerator(torch.Generator):
    """A loader's generator that we added, and so may seed anew for each epoch."""

    def start_epoch(self, epoch: int) -> None:
        """Seed it from the global seed and the epoch."""
        self.manual_seed(zlib.crc32(f"{torch.initial_seed()} {epoch}".encode()))


def without_padding(loader: DataLoader[Any], mesh: Mesh) -> DataLoader[Any]:
    """Return an evaluation loader that gives each sample once, if we know its sampler."""
    batches = strided_batch_sampler(loader, mesh.distinct_batches.size)
    if batches is None or batches.drop_last or batches.sampler.drop_last:
        return loader
    return loader_with(loader, batch_sampler=EvaluationBatches(batches))


def runs_on_every_rank(loaders: list[Any]) -> bool:
    """Whether each rank sees all of the data, and so has nothing to sync."""
    batches = [getattr(loader, "batch_sampler", None) for loader in loaders]
    tiny = [isinstance(own, EvaluationBatches) and own.on_every_rank for own in batches]
    if any(tiny) and not all(tiny):
        warn_on_first_rank(
            "An evaluation loader has fewer samples than there are data-parallel ranks, so each "
            "rank runs all of them. Means are right, but sums count every sample once "
            "for each rank."
        )
    return bool(tiny) and all(tiny)


class _NoBatches:
    """Lightning skips the loop, or raises, on a rank whose loaders say that they are empty."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def iterable_even_if_empty(loader: Any, length: int | None, mesh: Mesh, lockstep: Lockstep) -> Any:
    """Return an evaluation loader that runs its loop, if that of any rank does. A collective."""
    if length is None or lockstep.meet("a new loader", with_peers=False, value=length == 0):
        return loader
    _, longest = extremes(length, mesh.distinct_batches.control)
    return loader if length else _NoBatches(longest)
