"""The blocks in which 8-bit optimizers quantize: runs of elements of the flattened whole tensor.

Each block has one scale. Ranks keep to those blocks, so the result does not depend on the layout.
"""

import functools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.tensors.sharding import Sharding


class Blocks:
    """Those of one size that this rank's shard of a tensor touches. Get it from `blocks_of`."""

    def __init__(self, sharding: Sharding, size: int, device: torch.device) -> None:
        self._sharding, self._size = sharding, size
        count = math.ceil(sharding.shape.numel() / size)
        touched = torch.zeros(count * size, dtype=torch.bool, device="cpu")
        held = touched[: sharding.shape.numel()].view(sharding.shape)
        for piece in sharding.pieces(torch.empty(sharding.local_shape, device="meta")):
            held[piece.box] = True
        self.numbers = touched.view(count, size).any(1).nonzero().flatten().to(device)
        # Then every rank's shard, flattened, is its blocks in order.
        self.are_aligned = all(_is_aligned(sharding.at(rank), size) for rank in sharding.holders())

    def take(self, shard: Tensor, mesh: Mesh) -> Tensor:
        """Return the blocks as rows: a view if they are aligned, and otherwise by a collective."""
        if self.are_aligned:
            return shard.view(-1, self._size)
        whole = self._sharding.gather(shard, mesh).to(shard.device)
        return whole.view(-1, self._size)[self.numbers]

    def put(self, rows: Tensor, shard: Tensor) -> None:
        """Copy to the shard its part of what `take` returned."""
        if not self.are_aligned:
            whole = shard.new_empty(self._sharding.shape)
            whole.view(-1, self._size).view(torch.uint8)[self.numbers] = rows.view(torch.uint8)
            self._sharding.fill(shard, whole)

    def share_scales(self, own: Tensor, every: Tensor, mesh: Mesh) -> None:
        """Fill `every` with the scales of all blocks, from each rank's `own`. A collective."""
        scales = torch.zeros_like(every, device=own.device).index_copy_(0, self.numbers, own)
        scales = scales.to(mesh.device)
        for group in self._sharding.groups(mesh):
            dist.all_reduce(scales, dist.ReduceOp.MAX, group)  # No scale is negative.
        every.copy_(scales)


blocks_of = functools.lru_cache(maxsize=256)(Blocks)
"""Return the `Blocks` of these arguments, which are slow to make."""


def _is_aligned(sharding: Sharding, size: int) -> bool:
    dim = sharding.cut.dim if sharding.cut else 0
    step = sharding.shape[dim + 1 :].numel()
    edges = [sharding.shape[dim:].numel()]
    for piece in sharding.pieces(torch.empty(sharding.local_shape, device="meta")):
        edges += [piece.offsets[dim] * step, piece.values.shape[dim] * step]
    return all(edge % size == 0 for edge in edges)
