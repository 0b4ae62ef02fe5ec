"""Reading one part of a stream, with bookmarks from which a resume returns to its position."""

import contextlib
import itertools
import pickle
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from lightning_sharded.comm.progress import progress_bar
from lightning_sharded.comm.rng import (
    PrivateStream,
    isolated_rng,
    rng_fingerprint,
    rng_state,
    set_rng_state,
)
from lightning_sharded.data.peers import batch_fingerprint
from lightning_sharded.data.stream.position import Bookmark, Cursor, Position, Report
from lightning_sharded.data.stream.sources import Source

_CPU = torch.device("cpu")
_END = object()
# A state can be large. A resume reads again what has followed the latest bookmark.
_SHARE_OF_TIME_FOR_BOOKMARKS = 0.01


class Part:
    """A worker's whole stream draws from its generators. A dealt part has its own, if it draws."""

    def __init__(self, source: Source, start: Position, name: str, worker: int) -> None:
        self._source, self._start, self._name, self._worker = source, start, name, worker
        self._draws: PrivateStream | None = None
        self._next_bookmark, self._has_ended = 0.0, False

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._draws is None else self._draws.drawing()

    def _restart_at(self, index: int, state: Any) -> bytes:
        rng = (self._draws and self._draws.state) if self._start.is_dealt else rng_state(_CPU)
        return pickle.dumps({"index": index, "state": state, "rng": rng})

    def _open(self, restart: bytes) -> None:
        self._restart, fields = restart, pickle.loads(restart)
        if self._start.is_dealt:
            self._draws = fields["rng"] and PrivateStream.resumed(fields["rng"])
        else:
            set_rng_state(fields["rng"], _CPU)
        self._start_reading(fields["index"], fields["state"])

    def _start_reading(self, index: int, state: Any) -> None:
        self._index, self._has_state = index, state is not None
        part = self._name if self._start.is_dealt else None
        with self._drawing():
            self._opened = self._source.open(part, self._start.plan, index, state)
        # `islice` calls `iter`, on which a dataset that is its own iterator starts again.
        self._samples: Iterator[Any] = map(next, itertools.repeat(self._opened.samples))

    def go_to(self, cursor: Cursor, report: Report) -> None:
        """Open the part after the samples that the cursor counts."""
        if (mark := cursor.bookmark) is None:
            self._open_anew()
            return
        self._origin = mark.origin
        if (found := self._return(mark.restart, cursor)) == mark.checksum:
            return
        if self._has_state:
            # A sample that differs each time has an unseeded augmentation, and tells nothing.
            if found is not None and self._return(mark.restart, cursor) != found:
                return
            # A generator that counts after its `yield` has a state that is one behind.
            if self._return(mark.restart, cursor, behind=1) == mark.checksum:
                return
            found = self._return(mark.origin, cursor)  # Its state is not whole.
        report.has_changed |= found != mark.checksum

    def _open_anew(self) -> None:
        if self._start.is_dealt:
            seed = zlib.crc32(repr((self._start.seeds[0], self._name)).encode())
            self._draws = PrivateStream(seed)
        state = self._source.first_state() if self._source.keeps_state else None
        self._origin, self._restart = self._restart_at(0, state), self._restart_at(0, None)
        self._start_reading(0, None)

    def _return(self, restart: bytes, cursor: Cursor, behind: int = 0) -> int | None:
        """Go on from `restart` to the cursor. Return the checked sample's checksum, if it came."""
        self._open(restart)
        assert cursor.bookmark is not None
        checked, samples, found = cursor.bookmark.checked, self._samples, None
        draws = self._start.is_dealt and pickle.loads(cursor.bookmark.restart)["rng"] is not None
        is_shown = self._start.rank == self._worker == 0
        what, count = (
            f"Returning to sample {cursor.samples:,} of the stream",
            cursor.samples - self._index,
        )
        with self._drawing(), progress_bar(what, count, is_shown, unit="sample") as bar:
            for index in range(self._index - behind, cursor.samples):
                if (sample := next(samples, _END)) is _END:
                    return None
                if index == checked:
                    found = _checksum(sample, draws)
                bar.update()
        self._index = cursor.samples
        return found

    def finish(self, cursor: Cursor, has_ended: bool) -> None:
        """Bring a dataset with a state of its own to where an earlier pass has left it."""
        if cursor.bookmark and pickle.loads(cursor.bookmark.restart)["state"] is not None:
            with isolated_rng(_CPU, 0):
                self._return(cursor.bookmark.restart, cursor)
                if has_ended:
                    next(self._samples, None)

    def read(self, count: int, report: Report) -> list[Any]:
        """Return up to so many samples, or none at the end, and note them in the report."""
        if self._has_ended:  # Some iterators would start again.
            return []
        began = time.perf_counter()
        is_due, restart = began >= self._next_bookmark, self._restart
        # Before its first sample, a generator has not run, and its state may be an old one.
        if is_due and self._index and (state := self._opened.state()) is not None:
            restart = self._restart_at(self._index, state)
        spent, count = time.perf_counter() - began, 1 if is_due else count
        with self._drawing():
            samples = list(itertools.islice(self._samples, count))
            began = time.perf_counter()
            checksum = _checksum(samples[0], self._draws is not None) if is_due and samples else 0
        if self._draws is not None and not self._draws.has_drawn:
            self._draws = None
        self._has_ended = len(samples) < count
        if not samples:
            return samples
        bookmark = report.cursors[self._name].bookmark if self._name in report.cursors else None
        if is_due:
            self._restart = restart
            bookmark = Bookmark(restart, self._origin, self._index, checksum)
            spent += time.perf_counter() - began
            share = _SHARE_OF_TIME_FOR_BOOKMARKS / self._start.plan.get("open_parts", 1)
            self._next_bookmark = began + spent / share if self._index else 0.0
        self._index += len(samples)
        report.cursors[self._name] = Cursor(self._index, bookmark)
        return samples


def _checksum(sample: Any, draws: bool) -> int:
    """A step that runs again after a load draws other numbers, and may keep other rows."""
    return batch_fingerprint([sample, draws and rng_fingerprint(_CPU)])
