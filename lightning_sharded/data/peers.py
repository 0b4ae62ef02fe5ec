"""Tensor- and context-parallel peers need one batch and one random state."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import rng_state, set_rng_state


def share_rng(mesh: Mesh) -> None:
    """Give all ranks that share a batch the random state of the first."""
    if mesh.same_batch.size > 1:
        set_rng_state(
            gather_objects(rng_state(mesh.device), mesh.same_batch.control)[0], mesh.device
        )


def require_same_batch(batch: Any, mesh: Mesh) -> None:
    """Raise a RuntimeError on all ranks that share a batch, if theirs differ. A collective."""
    if not values_agree(_fingerprint(batch), mesh.same_batch.control):
        raise RuntimeError(
            f"Ranks {mesh.same_batch.global_ranks} are peers and got different "
            "batches. A sampler or an iterable dataset must divide the data by "
            "data-parallel rank, not global rank: take `rank` and `num_replicas` from "
            "`trainer.distributed_sampler_kwargs`. Augmentation must draw from the global "
            "generators of torch, NumPy or Python, and code that runs on rank 0 alone "
            "from a generator of its own."
        )


def _fingerprint(value: Any, checksum: int = 0, depth: int = 6) -> int:
    if isinstance(value, Tensor):
        dense = value.to_padded_tensor(0) if value.is_nested else value.to_dense()
        value = dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.tobytes(), checksum)
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), checksum)
    if depth == 0 or isinstance(value, Iterator):
        return checksum
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for child in value if isinstance(value, list | tuple) else fields.values():
        checksum = _fingerprint(child, checksum, depth - 1)
    return checksum
