"""Which rank writes each tensor of a file, and where."""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from lightning_sharded.checkpoint.file.archive import Member
from lightning_sharded.checkpoint.file.stock import record_name
from lightning_sharded.checkpoint.format.chunks import Box, covers_once
from lightning_sharded.checkpoint.saving import not_whole
from lightning_sharded.checkpoint.snapshot import Held, Snapshot

# NFS writes back whole pages, so two hosts must never write to one. This is the largest in use.
PAGE = 2**16
Offers = dict[tuple[str, torch.dtype, torch.Size], list[Box]]


class Record(NamedTuple):
    """A tensor of the file."""

    key: str
    dtype: torch.dtype
    shape: torch.Size
    member: Member
    sources: dict[Box, int] | None  # the rank that sends each box; None if its sharding tells


def offers_of(snapshot: Snapshot, sharded_alike: Collection[str]) -> Offers:
    """Return this rank's boxes of the tensors whose holders the other ranks cannot work out."""
    return {
        (key, held.dtype, held.shape): [Box(at, tuple(values.shape)) for at, values in held.pieces]
        for key, held in snapshot.tensors.items()
        if key not in sharded_alike and held.pieces
    }


def plan_file(
    snapshot: Snapshot, sharded_alike: Collection[str], offers: Sequence[Offers], writers: int
) -> list[list[Record]]:
    """Return the records of each writer, largest first. They lie in a row, on pages of their own.

    Args:
        snapshot: The first rank's. Its row comes last, since it goes on to end the file.
        offers: Those of all ranks.
        writers: How many of the first ranks write.
    """
    tensors = snapshot.tensors
    sizes = {key: math.prod(held.shape) * held.dtype.itemsize for key, held in tensors.items()}
    names = {key: record_name(number) for number, key in enumerate(tensors)}
    dealt: list[list[str]] = [[] for _ in range(writers)]
    loads = [(0, writer) for writer in range(writers)]
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], writer))
        dealt[writer].append(key)
    records: list[list[Record]] = [[] for _ in dealt]
    position = 0
    for writer in reversed(range(writers)):
        position += -position % PAGE
        for key in dealt[writer]:
            held, member = tensors[key], Member(names[key], position, sizes[key])
            sources = None if key in sharded_alike else _sources(key, held, offers)
            records[writer].append(Record(key, held.dtype, held.shape, member, sources))
            position = member.start + member.size
    return records


def start_of_first_rank(plan: Sequence[Sequence[Record]]) -> int:
    """Return where the first rank starts to write."""
    ends = (own[-1].member.start + own[-1].member.size for own in plan[1:] if own)
    return math.ceil(max(ends, default=0) / PAGE) * PAGE


def _sources(key: str, held: Held, offers: Sequence[Offers]) -> dict[Box, int]:
    sources: dict[Box, int] = {}
    for rank, own in enumerate(offers):
        for box in own.get((key, held.dtype, held.shape), ()):
            sources.setdefault(box, rank)
    if not covers_once(list(sources), tuple(held.shape)):
        raise not_whole(key)
    return sources
