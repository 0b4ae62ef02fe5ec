"""Bringing the pieces of each tensor to its writer, through host memory."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.file.plan import Record
from lightning_sharded.checkpoint.format.chunks import Box
from lightning_sharded.checkpoint.saving import host_bytes
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.tensors.sharding import Piece


class Collector:
    """In each round, every writer gets one tensor. Making it allocates the memory for that."""

    def __init__(
        self, snapshot: Snapshot, plan: Sequence[Sequence[Record]], group: dist.ProcessGroup | None
    ) -> None:
        self._tensors, self._plan = snapshot.tensors, plan
        self._group: Any = group
        self._rank = 0 if group is None else group.rank()
        own = plan[self._rank] if self._rank < len(plan) else ()
        largest = max((record.member.size for record in own), default=0)
        self._buffer = torch.empty(largest, dtype=torch.uint8, device="cpu")

    def __iter__(self) -> Iterator[tuple[Record, Tensor]]:
        """Yield this rank's records with their bytes, which last until the next. A collective."""
        for records in zip_longest(*self._plan):
            sends = [
                self._group.send([host_bytes(piece.values)], writer, 0)
                for writer, record in enumerate(records)
                if record is not None and writer != self._rank
                for piece in self._pieces_for(record, writer)
            ]
            if self._rank < len(records) and (own := records[self._rank]) is not None:
                yield own, self._receive(own)
            for send in sends:
                send.wait()

    def _pieces_for(self, record: Record, writer: int) -> list[Piece]:
        if (held := self._tensors.get(record.key)) is None:
            return []
        if record.sources is not None:
            boxes = ((Box(p.offsets, tuple(p.values.shape)), p) for p in held.pieces)
            return [piece for box, piece in boxes if record.sources.get(box) == self._rank]
        assert held.sharding is not None
        return held.pieces if held.sharding.is_same_copy(writer) else []

    def _others_boxes(self, record: Record) -> Iterator[tuple[Box, int]]:
        if record.sources is not None:
            yield from (each for each in record.sources.items() if each[1] != self._rank)
            return
        sharding = self._tensors[record.key].sharding
        assert sharding is not None
        for rank in set(sharding.holders()) - {self._rank}:
            theirs = sharding.at(rank)
            for at, values in theirs.pieces(torch.empty(theirs.local_shape, device="meta")):
                yield Box(at, tuple(values.shape)), rank

    def _receive(self, record: Record) -> Tensor:
        raw = self._buffer[: record.member.size]
        whole, receives = raw.view(record.dtype).view(record.shape), []
        for box, rank in self._others_boxes(record):
            place = whole[box.slices]
            if place.is_contiguous():
                receives.append(self._group.recv([host_bytes(place)], rank, 0))
                continue
            part = torch.empty(box.sizes, dtype=record.dtype, device="cpu")  # one at a time
            self._group.recv([host_bytes(part)], rank, 0).wait()
            place.copy_(part)
        for piece in self._pieces_for(record, self._rank):
            whole[piece.box] = piece.values
        for receive in receives:
            receive.wait()
        return raw
