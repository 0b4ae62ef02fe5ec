"""Tensor- and context-parallel peers need one batch and one random state."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import rng_state, set_rng_state
from lightning_sharded.tensors import replicas
from lightning_sharded.tensors.nested import leaves_in


def share_rng(mesh: Mesh) -> None:
    """Give all ranks that share a batch the random state of the first."""
    if mesh.same_batch.size > 1:
        set_rng_state(
            gather_objects(rng_state(mesh.device), mesh.same_batch.control)[0], mesh.device
        )


def require_same_batch(batch: Any, mesh: Mesh) -> None:
    """Raise a RuntimeError on all ranks that share a batch, if theirs differ. A collective."""
    if not values_agree(batch_fingerprint(batch), mesh.same_batch.control):
        raise RuntimeError(
            f"Ranks {mesh.same_batch.global_ranks} are peers and got different "
            "batches. A sampler or an iterable dataset must divide the data by "
            "data-parallel rank, not global rank: take `rank` and `num_replicas` from "
            "`trainer.distributed_sampler_kwargs`. Augmentation must draw from the global "
            "generators of torch, NumPy or Python, and code that runs on rank 0 alone "
            "from a generator of its own."
        )


def batch_fingerprint(batch: Any) -> int:
    """Return a checksum of the tensors, arrays, numbers and texts in a batch, or 0 for none."""
    checksum = 0
    for leaf in leaves_in(batch):
        if isinstance(leaf, Tensor):
            checksum = replicas.checksum(leaf, checksum)
        elif not isinstance(leaf, np.ndarray):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
        elif leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
    return checksum


def count_samples(batch: Any, batch_size: int | None = None) -> int:
    """Return the samples of a batch by its first tensor, and by its loader's `batch_size`."""
    first = next(arrays_in(batch), None)
    if first is None:
        return batch_size or 1
    if batch_size is None:
        return max(len(first), 1)
    # Recurrent networks often have the time first.
    return batch_size if batch_size in first.shape[:2] else max(min(len(first), batch_size), 1)


def arrays_in(batch: Any) -> Iterator[Any]:
    """Yield a batch's tensors and NumPy arrays, but for those with no dimension."""
    for leaf in leaves_in(batch, depth=4):
        if getattr(leaf, "ndim", 0) and not getattr(leaf, "is_nested", False):
            yield leaf
