"""Where one rank stands in a stream. `Position.to_saved` is part of the checkpoint format."""

import pickle
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor


class Bookmark(NamedTuple):
    """What it takes to return to a part, and to tell that it still gives the same samples."""

    # Pickled, since a dataset goes on editing its state: the `index` at which to start reading,
    # the dataset's own `state` there if it has one, and the generators in `rng`.
    restart: bytes
    origin: bytes  # the same for the part's first sample, in case a later state is not whole
    checked: int  # the index of a sample at or after that start, which has been handed out
    checksum: int  # of that sample


class Cursor(NamedTuple):
    """How far one part has been read."""

    samples: int = 0
    bookmark: Bookmark | None = None


@dataclass
class Report:
    """What a worker has read for one batch."""

    worker: int
    turn: int = 0  # It counts the worker's samples, and so tells which open part is next.
    samples: int = 0
    cursors: dict[str, Cursor] = field(default_factory=dict)  # with a bookmark only if it is new
    finished: list[str] = field(default_factory=list)
    has_changed: bool = False  # whether a part gave other samples than before the resume


@dataclass(frozen=True)
class Position:
    """One rank's share of a pass over a stream. Each batch makes a new one."""

    rank: int
    ranks: int
    epoch: int
    batch_size: int | None
    workers: int
    plan: dict[str, Any]  # what the source has fixed for the pass
    queues: tuple[tuple[str, ...], ...]  # each worker's unfinished parts, in order
    turns: tuple[int, ...]
    is_dealt: bool  # whether we divided the parts among the ranks
    is_users: bool = False  # whether the user divided the stream
    # What the workers' seeds follow from: a number, the rank if it counts, the loader's generator.
    seeds: tuple[int, int, Tensor | None] = (0, 0, None)
    next_worker: int = 0
    cursors: dict[str, Cursor] = field(default_factory=dict)
    finished: tuple[str, ...] = ()
    samples: int = 0
    is_over: bool = False  # whether the loop has left the pass
    has_ended: bool = False  # whether it has asked for a batch after the last

    def after(self, report: Report) -> "Position":
        """Return the position once the batch of this report has been handed out."""
        cursors, queues, turns = dict(self.cursors), list(self.queues), list(self.turns)
        for name, (samples, bookmark) in report.cursors.items():
            cursors[name] = Cursor(samples, bookmark or cursors[name].bookmark)
        finished, worker = self.finished, report.worker
        if report.finished and self.is_dealt:  # A worker's whole stream keeps its cursor.
            finished += tuple(report.finished)
            queues[worker] = tuple(name for name in queues[worker] if name not in report.finished)
            cursors = {name: c for name, c in cursors.items() if name not in report.finished}
        turns[worker] = report.turn
        return replace(
            self,
            cursors=cursors,
            finished=finished,
            queues=tuple(queues),
            turns=tuple(turns),
            next_worker=(worker + 1) % len(queues),
            samples=self.samples + report.samples,
        )

    def to_saved(self) -> dict[str, Any]:
        """Return it in plain types. A dataset's state is as the dataset gave it."""
        cursors = {
            name: (samples, pickle.loads(mark.restart), pickle.loads(mark.origin), *mark[2:])
            for name, (samples, mark) in self.cursors.items()
            if mark is not None
        }
        return vars(self) | {"cursors": cursors}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        """Return the position that `to_saved` was called on."""
        cursors = {
            name: Cursor(samples, Bookmark(pickle.dumps(restart), pickle.dumps(origin), *check))
            for name, (samples, restart, origin, *check) in saved["cursors"].items()
        }
        fields: dict[str, Any] = saved | {"cursors": cursors}
        return cls(**fields)


def merged(by_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return the saved positions of all ranks as one list. Ranks that take turns have one."""
    positions = list({each["rank"]: each for own in by_rank for each in own}.values())
    is_whole = positions and not (positions[0]["is_dealt"] or positions[0]["is_users"])
    return positions[:1] if is_whole else positions


def dealt(parts: list[str], rank: int, ranks: int, workers: int) -> tuple[tuple[str, ...], ...]:
    """Return the queues of this rank's workers. Each rank gets a part before any gets two."""
    own, readers = parts[rank::ranks], max(workers, 1)
    return tuple(tuple(own[worker::readers]) for worker in range(readers))
