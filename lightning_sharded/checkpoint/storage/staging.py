"""The host memory from which a save in the background writes."""

import math
import mmap
from dataclasses import replace

import torch
from torch import Tensor

from lightning_sharded.checkpoint.snapshot import Held, Snapshot
from lightning_sharded.tensors.sharding import Piece

ALIGNMENT = 64
# torch rounds a pinned allocation up to a power of two, which would nearly double one large buffer.
PINNED_BLOCK = 2**30


class Staging:
    """Host memory for one snapshot. It is kept, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._kinds: list[tuple[torch.dtype, torch.Size]] = []  # of the last snapshot's pieces
        self._slots: list[Tensor] = []  # a view of the memory for each of those

    def copy(self, snapshot: Snapshot) -> Snapshot:
        """Return a copy whose values training cannot change. It lasts until the next copy."""
        values = [piece.values for held in snapshot.tensors.values() for piece in held.pieces]
        kinds = [(each.dtype, each.shape) for each in values]
        devices = {each.device for each in values if not each.is_cpu}
        if kinds != self._kinds:
            self._slots, self._kinds = [], []  # The old memory goes first.
            self._slots, self._kinds = _slots_for(values, is_pinned=bool(devices)), kinds
        slots, tensors = iter(self._slots), {}
        for key, held in snapshot.tensors.items():
            pieces = [
                Piece(at, next(slots).copy_(own, non_blocking=True)) for at, own in held.pieces
            ]
            tensors[key] = Held(held.dtype, held.shape, pieces, held.sharding)
        for device in devices:
            torch.accelerator.synchronize(device)
        return replace(snapshot, tensors=tensors)


@torch.inference_mode(False)  # A later save may not be under it.
def _slots_for(values: list[Tensor], is_pinned: bool) -> list[Tensor]:
    sizes = [math.ceil(each.nbytes / ALIGNMENT) * ALIGNMENT for each in values]
    slots, left, free = [], sum(sizes), torch.empty(0, dtype=torch.uint8, device="cpu")
    for each, size in zip(values, sizes, strict=True):
        if size > len(free):
            free = _pinned(max(size, min(left, PINNED_BLOCK))) if is_pinned else _shared(left)
        slots.append(free[: each.nbytes].view(each.dtype).view(each.shape))
        free, left = free[size:], left - size
    return slots


def _pinned(size: int) -> Tensor:
    rounded = 1 << (size - 1).bit_length()
    return torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True)


def _shared(size: int) -> Tensor:
    """Private pages would be copied at the next write, each time a loader has forked workers."""
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    return torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.uint8)
