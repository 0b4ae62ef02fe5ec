"""One pass over a stream on one rank: its batches, and the position after each."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, TypeVar

from lightning_sharded.data.stream import takeover
from lightning_sharded.data.stream.position import Position, Report

T = TypeVar("T")


class TrackedPass:
    """Batches go through `read`, `follow` and `hand_out`. Code between those may read ahead.

    Args:
        resumed: The saved positions that it goes on from, if any.
        window: How many batches the loop may want to go back.
    """

    def __init__(self, start: Position, resumed: list[Position], window: int) -> None:
        self.start, self.resumed = start, resumed
        self.is_at_last_batch = False  # It is known only if `hand_out` looks ahead.
        self._position = start
        self._reports: deque[list[Report]] = deque()  # of the batches between `read` and `follow`
        # After the latest batches that the loop has got. The Trainer may hold one for later.
        self._history = deque([start], maxlen=window + 3)
        self._batches: Callable[[], object] = lambda: True

    def position(self, batches_back: int = 0) -> Position:
        """Return the position as it was before the loop's last so many batches."""
        return self._history[max(len(self._history) - 1 - batches_back, 0)]

    @property
    def is_in_use(self) -> bool:
        """Whether the loop can still ask it for a batch."""
        return self._batches() is not None and not self.position().is_over

    @property
    def was_a_look(self) -> bool:
        """Whether the loop has dropped it after one batch at most."""
        return self._batches() is None and len(self._history) <= 2

    def read(self, items: Iterator[tuple[list[Any], Report]]) -> Iterator[Any]:
        """Yield the batches that the readers give."""
        pending = []
        for batches, report in items:
            if report.has_changed:
                _complain(report, self.start)
            if report.cursors or report.finished:
                pending.append(report)
            for batch in batches:
                self._reports.append(pending)
                pending = []
                yield batch

    def follow(self, batches: Iterator[Any], is_users: bool) -> Iterator[Any]:
        """Yield those batches again, once it is known whether the user has divided the stream."""
        if is_users and self.resumed and self.resumed[0].ranks != self.start.ranks:
            raise takeover.divided_by_the_user(self.resumed[0].ranks)
        self._position = replace(self._position, is_users=is_users)
        for batch in batches:
            for report in self._reports.popleft():
                self._position = self._position.after(report)
            yield batch

    def hand_out(
        self,
        batches: Iterator[T],
        through: Callable[[Iterator[Any]], Iterator[Any]],
        looks_ahead: bool,
        on_batch: Callable[["TrackedPass"], None],
    ) -> Iterator[T]:
        """Return what goes to the loop. `through` passes items on, and may drop the last ones."""

        def handed_out() -> Iterator[T]:
            items = through((batch, self._position) for batch in batches)
            pairs = pairwise(chain(items, [None])) if looks_ahead else ((i, True) for i in items)
            for item, following in pairs:
                assert item is not None
                self._history.append(item[1])
                self.is_at_last_batch = following is None
                on_batch(self)
                yield item[0]
            self._history[-1] = replace(self._history[-1], is_over=True, has_ended=True)

        self._batches = weakref.ref(own := handed_out())
        return own


def _complain(report: Report, start: Position) -> None:
    if not start.is_dealt:
        raise RuntimeError(
            "The stream gives other samples than before the checkpoint was saved, so a resume "
            "would repeat some and miss others. Seed each generator of its own, and keep its data "
            "and, if it divides itself among the ranks, data_parallel_size as they were. "
            + takeover.LEAVE_THE_POSITION
        )
    warnings.warn(
        "A shard of the stream gives other samples than before the checkpoint was saved. If its "
        "rows or their order have changed, the rest of it may repeat and miss some.",
        stacklevel=2,
    )
