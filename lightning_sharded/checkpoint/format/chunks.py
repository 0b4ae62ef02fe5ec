"""The boxes in which a tensor is stored, and where their bytes are."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

MOST_CUT_DIMENSIONS = 6


class Extent(NamedTuple):
    """A range of bytes in one of the checkpoint's files."""

    file: str
    start: int
    length: int
    crc32: int
    seed: int = 0  # the checksum that this one goes on from


class Lookup(NamedTuple):
    """What to ask the index of a rank's file, to get the extent of a chunk in a grid."""

    rank: int
    tensor: int  # its number among the tensors that have a grid
    first_element: int  # of the chunk, in the flattened tensor
    length: int


class Box(NamedTuple):
    """A part of a whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """What takes it from the whole tensor."""
        return tuple(slice(o, o + n) for o, n in zip(self.offsets, self.sizes, strict=True))


class Chunk(NamedTuple):
    """A box of a whole tensor, and where its bytes are."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: Extent | Lookup


def flat_position(offsets: Sequence[int], shape: Sequence[int]) -> int:
    """Return the position of an element in the flattened tensor."""
    position = 0
    for offset, size in zip(offsets, shape, strict=True):
        position = position * size + offset
    return position


def covers_once(chunks: Sequence[Chunk | Box], shape: tuple[int, ...]) -> bool:
    """Whether the chunks cover a tensor of this shape, with no overlap.

    Boxes tile a box if their corners, with alternating signs, cancel but for its own.
    """
    cut = [dim for dim, size in enumerate(shape) if any(c.sizes[dim] != size for c in chunks)]
    if len(cut) > MOST_CUT_DIMENSIONS or 0 in shape or not chunks:
        return 0 in shape
    signs = [math.prod(each) for each in product((1, -1), repeat=len(cut))]
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, chunk.offsets, chunk.sizes) for chunk in chunks] + [(-1, (0,) * len(shape), shape)]
    for weight, offsets, sizes in boxes:
        ends = [(offsets[dim], offsets[dim] + sizes[dim]) for dim in cut]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())
