"""Dividing `predict` among the data-parallel ranks, and putting its results back in order."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.upstream import loader_with
from lightning_sharded.integrations.trainer.upstream import unwrap_index_recorder
from lightning_sharded.tensors.upstream import tree_leaves


class _Turns:
    """The batches that one device has, dealt out in turn, so that they can be put in order."""

    def __init__(self, batches: Any, dp: int, rank: int) -> None:
        self._batches, self._dp, self._rank = batches, dp, rank
        # A rank with no batch repeats the first, since Lightning allows it no empty loader.
        self.is_spare = 0 < len(batches) <= rank

    def __iter__(self) -> Iterator[Any]:
        if self.is_spare:
            return islice(self._batches, 1)
        return islice(self._batches, self._rank, None, self._dp)

    def __len__(self) -> int:
        return self.is_spare + len(range(self._rank, len(self._batches), self._dp))


def dealt_in_turn(loader: DataLoader[Any], mesh: Mesh) -> DataLoader[Any]:
    divided = isinstance(loader.sampler, DistributedSampler)
    if divided or isinstance(loader.dataset, IterableDataset):
        return loader
    if loader.batch_sampler is None:
        return loader_with(loader, sampler=_Turns(loader.sampler, mesh.dp.size, mesh.dp.rank))
    batches = unwrap_index_recorder(loader.batch_sampler)
    if isinstance(getattr(batches, "sampler", None), DistributedSampler):
        return loader
    recorder: Any = type(loader.batch_sampler)
    return loader_with(loader, batch_sampler=recorder(_Turns(batches, mesh.dp.size, mesh.dp.rank)))


def gather(outputs: list[Any] | None, loaders: Any, mesh: Mesh) -> list[Any]:
    if outputs is None or loaders is None:
        raise ValueError(
            "gather_predictions takes what trainer.predict returns, so call that first."
        )
    loaders = tree_leaves(loaders)
    if len(loaders) == 1:
        return _interleave(outputs, loaders[0], mesh)
    return [_interleave(own, loader, mesh) for own, loader in zip(outputs, loaders, strict=True)]


def _interleave(outputs: list[Any], loader: Any, mesh: Mesh) -> list[Any]:
    batches = unwrap_index_recorder(getattr(loader, "batch_sampler", None))
    if getattr(batches or getattr(loader, "sampler", None), "is_spare", False):
        outputs = []
    missing = object()
    turns = zip_longest(*gather_objects(outputs, mesh.dp.control), fillvalue=missing)
    return [output for output in chain(*turns) if output is not missing]
