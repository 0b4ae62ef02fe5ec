"""Which rank wrote which box of a tensor, in a form that does not grow with the ranks that shard.

Each dimension is cut into intervals, and a cell is one interval of each. An interval has a rank,
and the ranks of a cell's intervals add up to the rank that holds the cell.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from lightning_sharded.comm.layout import Role
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding


class Run(NamedTuple):
    """Consecutive intervals of one size. The first has `rank`, and each next one `step` more."""

    intervals: int
    size: int
    rank: int
    step: int


class Cell(NamedTuple):
    """A box of a grid, and the rank that holds it in the first copy of the tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int


Grid = tuple[tuple[Run, ...], ...]
"""The runs of each dimension, in order."""


def shape_of(grid: Grid) -> tuple[int, ...]:
    """Return the shape that the grid covers."""
    return tuple(sum(run.intervals * run.size for run in runs) for runs in grid)


def cells_in(grid: Grid, low: Sequence[int], high: Sequence[int]) -> Iterator[Cell]:
    """Yield the cells that overlap the box from `low` up to `high`, without visiting any other."""
    by_dimension = [_intervals_in(*each) for each in zip(grid, low, high, strict=True)]
    for intervals in product(*by_dimension):
        offsets, sizes, ranks = zip(*intervals, strict=True)
        yield Cell(offsets, sizes, sum(ranks))


def _intervals_in(runs: Sequence[Run], low: int, high: int) -> list[tuple[int, int, int]]:
    """The start, size and rank of each."""
    found, start = [], 0
    for count, size, rank, step in runs:
        first = max((low - start) // size, 0)
        last = min((high - 1 - start) // size, count - 1)
        found += [(start + i * size, size, rank + i * step) for i in range(first, last + 1)]
        start += count * size
    return found


def grid_of(sharding: Sharding) -> Grid:
    """Return the grid whose cells are the pieces of all ranks. The tensor must have elements."""
    shards, shard_step = _size_and_step(sharding, sharding.rows_over)
    peers, peer_step = _size_and_step(sharding, Role.TENSOR_PARALLEL)
    cut = sharding.cut or Cut(0, (sharding.shape[0],))
    along_cut: list[tuple[int, list[Run]]] = []  # by where they start
    for peer in range(peers):
        rows_per_shard = math.ceil(cut.length(peer, peers) / shards)
        position = 0  # in this peer's part
        for start, length in cut.spans(peer, peers):
            if length and cut.dim == 0:
                runs = _rows(position, length, rows_per_shard, peer * peer_step, shard_step)
                along_cut.append((start, runs))
            elif length:
                along_cut.append((start, [Run(1, length, peer * peer_step, 0)]))
            position += length
    grid: list[tuple[Run, ...]] = [(Run(1, size, 0, 0),) for size in sharding.shape]
    rows = sharding.shape[0]
    grid[0] = tuple(_rows(0, rows, math.ceil(rows / shards), 0, shard_step))
    grid[cut.dim] = tuple(run for _, runs in sorted(along_cut) for run in runs)
    return tuple(grid)


def _size_and_step(sharding: Sharding, role: Role | None) -> tuple[int, int]:
    """How many ranks divide the tensor in this role, and how far apart they are."""
    if role is None or role not in sharding.roles:
        return 1, 0
    return sharding.layout.size(role), sharding.layout.step(role)


def _rows(position: int, length: int, rows_per_shard: int, rank: int, step: int) -> list[Run]:
    """Some rows of a part: the end of one shard, whole shards, and the start of another."""
    head = min(-position % rows_per_shard, length)
    whole, tail = divmod(length - head, rows_per_shard)
    runs = []
    for count, size in ((1, head), (whole, rows_per_shard), (1, tail)):
        if count and size:
            runs.append(Run(count, size, rank + position // rows_per_shard * step, step))
            position += count * size
    return runs
