"""Choosing which rank writes each piece of a save.

For a tensor that we have sharded, every rank works that out by itself. Only the pieces of other
tensors, such as buffers and the user's own DTensors, are offered to the first rank and dealt out.
"""

from collections.abc import Collection, Sequence
from itertools import islice

import torch
import torch.distributed as dist

from lightning_sharded.checkpoint.format.grid import Grid, grid_of
from lightning_sharded.checkpoint.format.manifest import OnGrid, TensorEntry
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.comm.agreement import minimum, value_of_rank
from lightning_sharded.tensors.sharding import Sharding

Offer = tuple[str, tuple[int, ...], int]  # a piece's tensor, its offsets and its bytes
# More copies than this do not take turns, since a load reads the index of each one that wrote.
MOST_WRITING_COPIES = 16


def keys_sharded_alike(snapshot: Snapshot, group: dist.ProcessGroup | None) -> list[str]:
    """Return the tensors that we have sharded, and that all ranks save alike. A collective."""
    if group is None:
        return []
    own = {
        key: repr((held.dtype, sharding.shape, sharding.layout, sharding.cut, sharding.rows_over))
        for key, held in snapshot.tensors.items()
        if (sharding := held.sharding) is not None and held.shape and held.shape.numel()
    }
    first = value_of_rank(own, 0, group)
    if not first:
        return []
    is_alike = [own.get(key) == description for key, description in first.items()]
    on_all = minimum(torch.tensor(is_alike, dtype=torch.uint8, device="cpu"), group).tolist()
    return [key for key, agreed in zip(first, on_all, strict=True) if agreed]


def entries_on_grids(snapshot: Snapshot, keys: Collection[str]) -> dict[str, TensorEntry]:
    """Return the manifest's entries for what `keys_sharded_alike` found. All ranks get the same.

    Of the copies of a tensor, the one with the least to write so far is saved.
    """
    grids: dict[Sharding, Grid] = {}
    loads: dict[object, dict[int, int]] = {}  # for each way of dividing, by a copy's first rank
    entries = {}
    for number, key in enumerate(sorted(keys)):
        held = snapshot.tensors[key]
        sharding = held.sharding
        assert sharding is not None
        if sharding not in grids:
            grids[sharding] = grid_of(sharding)
        if (roles := tuple(sharding.roles)) not in loads:
            loads[roles] = dict.fromkeys(_first_ranks_of_copies(sharding), 0)
        first_rank = min(loads[roles], key=loads[roles].__getitem__)
        on_grid = OnGrid(grids[sharding], first_rank, number)
        entries[key] = TensorEntry(held.dtype, tuple(held.shape), on_grid=on_grid)
        loads[roles][first_rank] += entries[key].nbytes
    return entries


def _first_ranks_of_copies(sharding: Sharding) -> list[int]:
    layout = sharding.layout
    firsts = (
        rank
        for rank in range(layout.world_size)
        if all(layout.index(role, rank) == 0 for role in sharding.roles)
    )
    return list(islice(firsts, MOST_WRITING_COPIES))


def choose_writers(offers: Sequence[Sequence[Offer]]) -> list[list[int]]:
    """For each rank, which of its offers it writes. Of a piece's holders, the least busy does.

    DCP's planner does the same, but in a time that grows with the square of the world.
    """
    holders: dict[Offer, list[tuple[int, int]]] = {}
    for rank, own in enumerate(offers):
        for position, offer in enumerate(own):
            holders.setdefault(offer, []).append((rank, position))
    loads = [0] * len(offers)
    chosen: list[list[int]] = [[] for _ in offers]
    for (_, _, size), candidates in holders.items():
        rank, position = min(candidates, key=lambda candidate: loads[candidate[0]])
        loads[rank] += size
        chosen[rank].append(position)
    return chosen
