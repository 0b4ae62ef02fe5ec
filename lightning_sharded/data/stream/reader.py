"""What a loader's worker does with its parts of a stream: return to them, and make batches."""

import itertools
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert, get_worker_info

from lightning_sharded.comm.progress import progress_bar
from lightning_sharded.comm.rng import (
    isolated_rng,
    rng_fingerprint,
    rng_state,
    seed_all,
    set_rng_state,
)
from lightning_sharded.data.peers import batch_fingerprint
from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.position import Bookmark, Cursor, Position, Report
from lightning_sharded.data.stream.sources import Source

_CPU = torch.device("cpu")
_END = object()
# A state can be large. A resume reads again what has followed the latest bookmark.
_SHARE_OF_TIME_FOR_BOOKMARKS = 0.01


@dataclass
class Reader(IterableDataset[tuple[list[Any], Report]]):
    """Yields a list of one batch or of none, with a report. Each worker has a copy.

    Args:
        start: Where the next pass begins. Later passes of a persistent worker begin anew.
        earlier: The cursors of a pass that has ended. A dataset's own state goes on from those.
    """

    source: Source
    start: Position
    collate: Callable[[Any], Any]
    drops_last: bool
    earlier: dict[str, Cursor]
    _has_run: bool = False

    def __iter__(self) -> Iterator[tuple[list[Any], Report]]:
        info, start = get_worker_info(), self.start
        worker = 0 if info is None else info.id
        cursors, has_run, self._has_run = (
            {} if self._has_run else start.cursors,
            self._has_run,
            True,
        )
        if worker < start.next_worker and not has_run:
            yield [], Report(worker)  # A DataLoader asks its first worker first.
        if start.is_dealt:
            upstream.change_worker_info(id=0, num_workers=1)  # or the part would be divided again
            where = start.seeds[0], start.rank, worker, start.samples
            seed_all(_CPU, zlib.crc32(repr(where).encode()))
        elif str(worker) in self.earlier and not has_run:
            _Part(self, str(worker), worker).finish(self.earlier[str(worker)])
        yield from self._batches(worker, cursors, 0 if has_run else start.turns[worker])

    def _batches(
        self, worker: int, cursors: dict[str, Cursor], turn: int
    ) -> Iterator[tuple[list[Any], Report]]:
        queue, parts = list(self.start.queues[worker]), dict[str, _Part]()
        size, most_open = self.start.batch_size, self.start.plan.get("open_parts", 1)
        seed = rng_fingerprint(_CPU)
        while queue:
            report, samples = Report(worker), list[Any]()
            while queue and len(samples) < (size or 1):
                open_parts = min(most_open, len(queue))
                name = queue[turn % open_parts]
                if name not in parts:
                    parts[name] = _Part(self, name, worker, seed)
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
        seeds = self.start.seeds[:2], self.start.is_dealt and self.start.rank
        with isolated_rng(_CPU, zlib.crc32(repr((seeds, where)).encode())):
            return self.collate(samples)


class _Part:
    """One part that a worker reads.

    Args:
        first_rng: The fingerprint of the worker's generators before it read anything.
    """

    def __init__(self, reader: Reader, name: str, worker: int, first_rng: int = 0) -> None:
        self._source, self._start = reader.source, reader.start
        self._name, self._worker, self._first_rng = name, worker, first_rng
        self._is_dealt = self._start.is_dealt
        self._next_bookmark, self._has_ended = 0.0, False

    def _open(self, restart: bytes | None) -> None:
        if restart is None:
            rng = None if self._is_dealt else rng_state(_CPU)
            restart = pickle.dumps({"index": 0, "state": None, "rng": rng})
        self._restart, fields = restart, pickle.loads(restart)
        if fields["rng"] is not None:
            set_rng_state(fields["rng"], _CPU)
        self._index, self._has_state = fields["index"], fields["state"] is not None
        part = self._name if self._is_dealt else None
        self._opened = self._source.open(part, self._start.plan, self._index, fields["state"])

    def go_to(self, cursor: Cursor, report: Report) -> None:
        """Open the part after the samples that the cursor counts."""
        self._open(cursor.bookmark and cursor.bookmark.restart)
        if self._skip_to(cursor):
            return
        if self._is_dealt and self._has_state:  # `datasets` has states that are a batch off.
            self._open(None)
            if self._skip_to(cursor):
                return
        report.has_changed, report.was_replayed = True, not (self._has_state or self._is_dealt)

    def _skip_to(self, cursor: Cursor) -> bool:
        """Return whether the samples on the way are those that were handed out."""
        if (mark := cursor.bookmark) is None:
            return True
        samples, is_same = self._opened.samples, True
        is_shown = self._start.rank == self._worker == 0
        what = f"Returning to sample {cursor.samples:,} of the stream"
        with progress_bar(what, cursor.samples - self._index, is_shown, unit="sample") as bar:
            for index in range(self._index, cursor.samples):
                if (sample := next(samples, _END)) is _END:
                    return False
                if index == mark.checked and mark.checksum not in (None, batch_fingerprint(sample)):
                    # A generator that counts after its `yield` has a state that is one behind.
                    is_same = self._has_state and not self._is_dealt
                    is_same = is_same and batch_fingerprint(next(samples, None)) == mark.checksum
                bar.update()
        self._index = cursor.samples
        return is_same

    def finish(self, cursor: Cursor) -> None:
        """Bring a dataset with a state of its own to where an earlier pass has left it."""
        if cursor.bookmark and pickle.loads(cursor.bookmark.restart)["state"] is not None:
            with isolated_rng(_CPU, 0):
                self._open(cursor.bookmark.restart)
                self._skip_to(cursor)
                next(self._opened.samples, None)

    def read(self, count: int, report: Report) -> list[Any]:
        """Return up to so many samples, or none at the end, and note them in the report."""
        began = time.perf_counter()
        is_due, restart = began >= self._next_bookmark, self._restart
        # Before its first sample, a generator has not run, and its state may be an old one.
        if (
            is_due
            and self._index
            and not self._has_ended
            and (state := self._opened.state()) is not None
        ):
            rng = None if self._is_dealt else rng_state(_CPU)
            restart = pickle.dumps({"index": self._index, "state": state, "rng": rng})
        spent = time.perf_counter() - began
        count = 0 if self._has_ended else 1 if is_due else count
        samples = list(itertools.islice(self._opened.samples, count))
        self._has_ended = len(samples) < max(count, 1)  # Some iterators would start again.
        if not samples:
            return samples
        bookmark = report.cursors[self._name].bookmark if self._name in report.cursors else None
        if is_due:
            began = time.perf_counter()
            # Parts that are read at once share the generators, so a resume draws other numbers.
            is_repeatable = not self._is_dealt or rng_fingerprint(_CPU) == self._first_rng
            checksum = batch_fingerprint(samples[0]) if is_repeatable else None
            self._restart, bookmark = restart, Bookmark(restart, self._index, checksum)
            spent += time.perf_counter() - began
            share = _SHARE_OF_TIME_FOR_BOOKMARKS / self._start.plan.get("open_parts", 1)
            self._next_bookmark = began + spent / share if self._index else 0.0
        self._index += len(samples)
        report.cursors[self._name] = Cursor(self._index, bookmark)
        return samples


def start_worker(given: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn` of a reader's loader. The user's own finds the user's dataset."""
    info: Any = get_worker_info()
    upstream.change_worker_info(dataset=info.dataset.source.dataset)
    if given is not None:
        given(worker)
