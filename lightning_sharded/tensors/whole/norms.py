"""Norms of sharded tensors, from the norms of their shards."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.whole.reads import POSITION_BITS, Reads


def norm_of(tensor: Tensor, order: float) -> Tensor:
    """Return a plain tensor's norm in float64, which is zero if it is empty."""
    tensor = tensor if tensor.numel() else tensor.new_zeros(1)
    norm: Tensor = torch.linalg.vector_norm(tensor, order, dtype=torch.float64)
    return norm


def terms_of(shards: Sequence[Tensor], order: float, mesh: Mesh) -> Tensor:
    """Return the norms of all ranks' shards, with a row for each rank. A collective."""
    # A maximum over ranks may drop a NaN, so each rank's term gets a place of its own.
    terms = torch.zeros(mesh.world.size, len(shards), dtype=torch.float64, device=mesh.device)
    terms[mesh.world.rank] = torch.stack([norm_of(each, order).to(mesh.device) for each in shards])
    dist.all_reduce(terms, group=mesh.world.group)
    return terms


def combined(terms: Tensor, sharding: Sharding, order: float) -> Tensor:
    """Return a tensor's norm, from its column of `terms_of`."""
    # Each part counts once. Indexing with a list would wait for the device.
    own = torch.stack([terms[rank] for rank in sorted(sharding.holders())])
    return own.max() if math.isinf(order) else own.pow(order).sum() ** (1 / order)


class Norms:
    """Serves a loop that takes the norm of each gradient or weight with two collectives in all.

    The second norm since a write also finds those of all tensors that were published with it.
    """

    def __init__(self, mesh: Mesh, reads: Reads) -> None:
        self._mesh, self._reads = mesh, reads
        self._progress = -1  # at which the terms were found
        self._terms: dict[tuple[int, float], Tensor] = {}  # by key and order

    def forget(self) -> None:
        """Note that a shard may have changed."""
        self._progress = -1

    def of(self, key: int, order: float, is_exposed: bool) -> Tensor:
        """Return the norm of a published tensor in float64. Any rank may call it alone."""
        reads = self._reads
        # Finishing a deferred reduction changes a shard, with no write to show for it.
        if self._progress != reads.progress or is_exposed or reads.deferred:
            self._progress, self._terms = -1 if reads.deferred else reads.progress, {}
        if (key, order) not in self._terms:
            keys = self._published_with(key) if self._terms else [key]
            if (whole := reads.read(key, is_exposed, norms=(order, keys))) is not None:
                return norm_of(whole, order)
            terms = terms_of([reads.published[each].local for each in keys], order, self._mesh)
            self._terms |= {(each, order): own for each, own in zip(keys, terms.T, strict=True)}
        return combined(self._terms[key, order], reads.published[key].sharding, order)

    def _published_with(self, key: int) -> list[int]:
        return [
            other
            for other, (local, _) in sorted(self._reads.published.items())
            if other == key or (other >> POSITION_BITS == key >> POSITION_BITS and _has_norm(local))
        ]


def _has_norm(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1
