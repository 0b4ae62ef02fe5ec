"""What a loader's worker does with its parts of a stream: read them in turn, and make batches."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert, get_worker_info

from lightning_sharded.comm.rng import (
    isolated_rng,
)
from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.part import Part
from lightning_sharded.data.stream.position import Cursor, Position, Report
from lightning_sharded.data.stream.sources import Source

_CPU = torch.device("cpu")


@dataclass
class Reader(IterableDataset[tuple[list[Any], Report]]):
    """Yields a list of one batch or of none, with a report. Each worker has a copy.

    Args:
        start: Where the next pass begins. Later passes of a persistent worker begin anew.
        earlier: The end of the pass before. A dataset's own state goes on from there.
    """

    source: Source
    start: Position
    collate: Callable[[Any], Any]
    drops_last: bool
    earlier: Position | None
    _passes: int = 0

    def __iter__(self) -> Iterator[tuple[list[Any], Report]]:
        info, start, earlier = get_worker_info(), self.start, self.earlier
        worker = 0 if info is None else info.id
        self._passes += 1
        if self._passes > 1:
            yield from self._batches(worker, {}, 0)
            return
        if worker < start.next_worker:
            yield [], Report(worker)  # A DataLoader asks its first worker first.
        if start.is_dealt:
            upstream.change_worker_info(id=0, num_workers=1)  # or the part would be divided again
        elif earlier is not None and (cursor := earlier.cursors.get(str(worker))):
            Part(self.source, start, str(worker), worker).finish(cursor, earlier.has_ended)
        yield from self._batches(worker, start.cursors, start.turns[worker])

    def _batches(
        self, worker: int, cursors: dict[str, Cursor], turn: int
    ) -> Iterator[tuple[list[Any], Report]]:
        queue, parts = list(self.start.queues[worker]), dict[str, Part]()
        size, most_open = self.start.batch_size, self.start.plan.get("open_parts", 1)
        while queue:
            report, samples = Report(worker), list[Any]()
            while queue and len(samples) < (size or 1):
                open_parts = min(most_open, len(queue))
                name = queue[turn % open_parts]
                if name not in parts:
                    parts[name] = Part(self.source, self.start, name, worker)
                    parts[name].go_to(cursors.get(name, Cursor()), report)
                read = parts[name].read(
                    (size or 1) - len(samples) if open_parts == 1 else 1, report
                )
                samples += read
                turn += len(read)
                if not read:
                    report.finished.append(name)
                    queue.remove(name)
                    del parts[name]
            report.turn, report.samples = turn, len(samples)
            if not samples or (len(samples) < (size or 1) and self.drops_last):
                yield [], report
                continue
            yield [self._collated(samples[0] if size is None else samples, worker, turn)], report

    def _collated(self, samples: Any, *where: int) -> Any:
        if self.collate in (default_collate, default_convert):
            return self.collate(samples)
        # A replay does not collate, so these draws must not change what the dataset draws.
        seeds = self.start.seeds[:2], self.start.is_dealt and self.start.rank, self._passes
        with isolated_rng(_CPU, zlib.crc32(repr((seeds, where)).encode())):
            return self.collate(samples)


def start_worker(given: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn` of a reader's loader. The user's own finds the user's dataset."""
    info: Any = get_worker_info()
    upstream.change_worker_info(dataset=info.dataset.source.dataset)
    if given is not None:
        given(worker)
