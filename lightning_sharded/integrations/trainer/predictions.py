"""Dividing `predict` among the data-parallel ranks, and putting its results back in order."""

from itertools import chain, zip_longest
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.samplers import BatchesInTurn
from lightning_sharded.data.upstream import loader_with
from lightning_sharded.integrations.trainer.upstream import unwrap_index_recorder
from lightning_sharded.tensors.upstream import tree_leaves


def with_batches_in_turn(loader: DataLoader[Any], mesh: Mesh) -> DataLoader[Any]:
    """Return a loader of this rank's share of the batches, unless they are divided already."""
    divided = isinstance(loader.sampler, DistributedSampler)
    if divided or isinstance(loader.dataset, IterableDataset):
        return loader
    if loader.batch_sampler is None:
        return loader_with(
            loader,
            sampler=BatchesInTurn(
                loader.sampler, mesh.distinct_batches.size, mesh.distinct_batches.rank
            ),
        )
    batches = unwrap_index_recorder(loader.batch_sampler)
    if isinstance(getattr(batches, "sampler", None), DistributedSampler):
        return loader
    recorder: Any = type(loader.batch_sampler)
    return loader_with(
        loader,
        batch_sampler=recorder(
            BatchesInTurn(batches, mesh.distinct_batches.size, mesh.distinct_batches.rank)
        ),
    )


def gather(outputs: list[Any] | None, loaders: Any, mesh: Mesh) -> list[Any]:
    """Return the outputs of all ranks, in the order of one device. A collective."""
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
    sampler = batches or getattr(loader, "sampler", None)
    if loader.context.is_spare or getattr(sampler, "is_spare", False):
        outputs = []
    missing = object()
    turns = zip_longest(*gather_objects(outputs, mesh.distinct_batches.control), fillvalue=missing)
    return [output for output in chain(*turns) if output is not missing]
