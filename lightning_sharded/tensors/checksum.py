"""A checksum of a tensor's bits that is the same on every layout and device, and needs no gather.

It is the sum, modulo 2**64, of each element's bits times a factor that depends on its position in
the whole tensor. So the checksums of a tensor's pieces add up to that of the tensor. All factors
are odd, so a change to one element always shows. It is no defence against a forged tensor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.tensors.shards import pieces_of

BLOCK = 2**21  # elements at a time, each of which takes 8 bytes of scratch memory
# No word has 8 bytes, since two changed signs of float64 would add up to 2**64.
_WORDS = {1: torch.int8, 2: torch.int16}
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


@torch.no_grad()
def checksum_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return that of this rank's pieces, as if cast to `dtype`. It is an int64 on their device."""
    sums = [_of_box(values, offsets, dtype) for offsets, values in pieces_of(tensor)]
    return torch.stack(sums).sum() if sums else torch.zeros((), dtype=torch.int64, device="cpu")


def is_first_replica(tensor: Tensor, rank: int) -> bool:
    """Whether this rank's pieces count, in a sum over all ranks that must have each value once."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    mesh = tensor.device_mesh
    replicated = (dim for dim, each in enumerate(tensor.placements) if each.is_replicate())
    return 0 in mesh.mesh and not any(map(mesh.get_local_rank, replicated))


def _of_box(values: Tensor, offsets: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    if values.numel() > BLOCK:
        dim = next(dim for dim, size in enumerate(values.shape) if size > 1)
        first, second = values.tensor_split(2, dim)
        later = [*offsets[:dim], offsets[dim] + first.shape[dim], *offsets[dim + 1 :]]
        return _of_box(first, offsets, dtype) + _of_box(second, later, dtype)
    flat = values.to(dtype or values.dtype).flatten().unsqueeze(-1)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32)).view(*values.shape, -1)
    total = words.long()
    # An element's factor is the product of one for each of its indices.
    for dim, offset in reversed(list(enumerate((*offsets, 0)))):
        total *= _factors(dim, offset, total.shape[dim], total.device)
        total = total.sum(dim) if total.shape[dim] > 1 else total.squeeze(dim)
    return total


def _factors(dim: int, start: int, length: int, device: torch.device) -> Tensor:
    factors = torch.arange(start, start + length, device=device) + ((dim + 1) << 48)
    for mixer in _MIXERS:
        factors *= mixer
        factors ^= factors >> 29
    return factors | 1
