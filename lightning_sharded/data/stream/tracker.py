"""Running the readers of a training stream on one rank, and keeping its position."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.comm.rng import PrivateStream, isolated_rng
from lightning_sharded.data.context import LoaderContext
from lightning_sharded.data.stream import takeover
from lightning_sharded.data.stream.choice import Settings
from lightning_sharded.data.stream.position import Cursor, Position, Report, dealt
from lightning_sharded.data.stream.reader import Reader, start_worker

T = TypeVar("T")
SavedPositions = list[dict[str, Any]]


class Tracker:
    """Reads the dataset of the user's loader, with that loader's settings."""

    def __init__(self, settings: Settings, context: LoaderContext) -> None:
        self._settings, self._context, self.source = settings, context, settings.source
        self.drops_last = settings.drops_last
        may_divide = context.divides or context.ranks.size == 1 or self.source.divides_itself
        may_deal = may_divide and self.source.is_divisible
        self.is_dealt: bool | None = None if may_deal else False  # until the ranks have compared
        self.position: Position | None = None  # after the latest batch that was read
        # The positions after the latest batches that the loop has got. It may be some ahead.
        self._handed_out: list[Position] = []
        self._saved: list[Position] = []  # from which the next pass goes on
        self.resumed: list[Position] = []  # from which the latest pass has
        self._reports: deque[list[Report]] = deque()  # for the batches not handed out yet
        self._persistent: DataLoader[Any] | None = None
        self._passes, self._was_saved = 0, False
        self._steps: int | None = None

    # Saving and resuming.

    def state(self, batches_back: int = 0) -> SavedPositions:
        """Return the position for a checkpoint, as it was before the last so many batches."""
        self._was_saved = True
        positions = self._saved or self._handed_out[-batches_back - 1 :][:1]
        return [position.to_saved() for position in positions]

    def warn_if_never_saved(self) -> None:
        """Call it after a save of the user's own loop, which may have left the loader out."""
        is_in_pass = self._handed_out and not self._handed_out[-1].is_over
        if is_in_pass and self._context.has_trained and not self._was_saved:
            warn_on_first_rank(
                "This checkpoint lacks the position of your stream, so a resume would train on its "
                "samples again. Add the loader to the state of fabric.save and fabric.load."
            )

    def resume(self, saved: SavedPositions) -> None:
        """Have the next pass go on from the positions of an earlier run's ranks."""
        self._saved = [Position.from_saved(each) for each in saved]
        self.position, self._persistent, self._handed_out = None, None, []

    def require_can_resume(self) -> None:
        """Raise now what the next pass would. All ranks must call it."""
        self.compare_with_other_ranks()
        if self._saved and not self._saved[0].is_over:
            self._taken_over(self._saved, self._fresh(0, (0, 0)))

    def undo_pass(self) -> None:
        """Have the next pass start where the latest one has."""
        self._saved, self._passes = self._saved or self.resumed, self._passes - 1

    def _fresh(self, epoch: int, seeds: tuple[int, int]) -> Position:
        ranks, settings = self._context.ranks, self._settings
        rank, workers = ranks.rank, settings.workers
        readers = max(workers, 1)
        plan = self.source.plan(epoch, ranks.size * readers, settings.batch_size or 1)
        queues: tuple[tuple[str, ...], ...] = tuple((str(worker),) for worker in range(readers))
        if self.is_dealt:
            queues = dealt(self.source.parts(plan), rank, ranks.size, workers)
        generator = None if settings.generator is None else settings.generator.get_state()
        job = rank, ranks.size, epoch, settings.batch_size, workers
        turns = (0,) * readers
        return Position(*job, plan, queues, turns, bool(self.is_dealt), seeds=(*seeds, generator))

    def _taken_over(self, saved: list[Position], fresh: Position) -> Position | None:
        """Return None if the saved positions are those of other data."""
        if not self.is_dealt:
            is_same = saved[0].plan.keys() >= fresh.plan.keys()
            return takeover.of_whole_stream(saved, fresh) if is_same else None
        if not saved[0].is_dealt and saved[0].plan.keys() == fresh.plan.keys():
            raise takeover.divided_by_the_user(saved[0].ranks, fresh.ranks)
        parts = (
            self.source.parts(saved[0].plan) if saved[0].plan.keys() == fresh.plan.keys() else []
        )
        is_same = not takeover.names_in(saved).isdisjoint(parts)
        return takeover.of_dealt_parts(saved, fresh, parts) if is_same else None

    # A pass.

    def compare_with_other_ranks(self) -> None:
        """Find out whether all ranks have the same dataset. A rank that is alone reads it all."""
        if self.is_dealt is not None:
            return
        with isolated_rng(torch.device("cpu"), 0):
            identity = self._context.ranks.size > 1 and self.source.identity()
        own = identity, self.source.seed, self.drops_last
        if (everyones := self._context.exchange("the start of a stream", own)) is not None:
            self.is_dealt = len({identity for identity, *_ in everyones}) == 1
            if self.is_dealt:
                _, self.source.seed, self.drops_last = everyones[0]

    def start(self, seed: int, rank_in_seeds: int) -> Iterator[Any]:
        """Start a pass and its workers, and return its batches. Those go through `follow` next."""
        saved, self._saved, earlier = self._saved, [], dict[str, Cursor]()
        if saved:
            self._passes = saved[0].epoch + saved[0].is_over
        epoch = self._context.epoch()
        start = self._fresh(self._passes if epoch is None else epoch, (seed, rank_in_seeds))
        self._passes, self.resumed = self._passes + 1, []
        if saved and saved[0].is_over:
            earlier = self._lasting_cursors(saved, start)
        elif saved and (taken := self._taken_over(saved, start)) is not None:
            start, self.resumed = taken, saved
            self.source.take_up(start.plan)
        elif saved:
            warn_on_first_rank(
                "The stream has other data than when the checkpoint was saved, so it is read from "
                "its start."
            )
        self.position, self._reports = start, deque()
        if not self._handed_out or epoch is None:
            self._handed_out = [start]
        return self._unpacked(self._iterate(start, earlier), self._reports)

    def _lasting_cursors(self, saved: list[Position], start: Position) -> dict[str, Cursor]:
        """A dataset lasts from pass to pass if it is on the rank, or in a persistent worker."""
        own = next((each for each in saved if each.rank == start.rank), saved[0])
        lasts = self.source.keeps_state and (start.workers == 0 or self._settings.is_persistent)
        is_same = own.workers == start.workers and (own.ranks == start.ranks or not own.is_users)
        return own.cursors if lasts and is_same else {}

    def _iterate(self, start: Position, earlier: dict[str, Cursor]) -> Iterator[Any]:
        settings, (seed, rank, generator) = self._settings, start.seeds
        if settings.generator is not None and generator is not None:
            settings.generator.set_state(generator)
        loader = self._persistent
        if loader is None:
            reader = Reader(self.source, start, settings.collate, self.drops_last, earlier)
            worker_init = self._context.worker_init(settings.worker_init, rank)
            loader = settings.loader_of(reader, partial(start_worker, worker_init))
            is_lasting = self.source.keeps_state and start.workers == settings.workers
            self._persistent = loader if loader.persistent_workers and is_lasting else None
        with isolated_rng(torch.device("cpu"), seed):
            items = iter(loader)
        if start.workers:
            return items
        # Ranks draw alike, whether they take turns or the stream divides itself by its draws.
        draws = PrivateStream(seed)
        return iter(draws.drawing()(partial(next, items, None)), None)

    def _unpacked(self, items: Iterator[Any], reports: deque[list[Report]]) -> Iterator[Any]:
        pending = []
        for batches, report in items:
            if report.has_changed:
                _complain(report)
            if report.cursors or report.finished:
                pending.append(report)
            for batch in batches:
                reports.append(pending)
                pending = []
                yield batch

    def follow(self, batches: Iterator[Any], is_users: bool) -> Iterator[Any]:
        """Yield the batches of the latest pass, which may have been read ahead, and count each."""
        assert self.position is not None
        ranks, reports = self._context.ranks.size, self._reports
        if is_users and self.resumed and self.resumed[0].ranks != ranks:
            raise takeover.divided_by_the_user(self.resumed[0].ranks, ranks)
        if self.source.why_whole and ranks > 1 and not is_users:
            warn_on_first_rank(
                f"Each rank reads all of this stream, since its shards cannot be divided under "
                f"{self.source.why_whole}.",
                SlowPathWarning,
            )
        self.position = replace(self.position, is_users=is_users)
        for batch in batches:
            if reports is self._reports and self.position is not None:
                for report in reports.popleft():
                    self.position = self.position.after(report)
            yield batch

    def hand_out(self, batches: Iterator[T], through: Callable[..., Iterator[Any]]) -> Iterator[T]:
        """Yield what goes to the loop, and note the position of each. `through` may read ahead."""
        reports = self._reports
        for batch, position in through((batch, self.position) for batch in batches):
            if reports is self._reports and position is not None:
                self._handed_out = [*self._handed_out[-self._context.window - 2 :], position]
            yield batch
        if reports is self._reports and self._handed_out:
            self._handed_out[-1] = replace(self._handed_out[-1], is_over=True)

    # Counting global batches.

    def _rounded(self, count: float) -> int:
        return math.floor(count) if self.drops_last else math.ceil(count)

    def steps_in_a_pass(self) -> int:
        """Return those of a stream whose parts are dealt, and have known sizes."""
        if self._steps is None:
            sizes = self.source.sizes(self._fresh(0, (0, 0)).plan) or {}
            self._steps = self._steps_of(list(sizes.values()))
        return self._steps

    def _steps_of(self, samples_by_worker: list[int]) -> int:
        size = self._settings.batch_size or 1
        batches = sum(self._rounded(samples / size) for samples in samples_by_worker)
        return self._rounded(batches / self._context.ranks.size)

    def steps_done(self, length: int | None) -> int | None:
        """Return what a loop over `length` batches must count as done, if the job has changed."""
        saved, now = self.resumed, self.position
        if not saved or now is None:
            return None
        if (saved[0].ranks, saved[0].batch_size, saved[0].workers) == (
            (now.ranks, now.batch_size, now.workers)
        ):
            return None
        seen = takeover.samples_seen(saved)
        if length is None or saved[0].is_users:
            return seen // ((now.batch_size or 1) * now.ranks)
        if (sizes := self.source.sizes(now.plan) if self.is_dealt else None) is None:
            return max(length - self._steps_of([max(len(self.source.dataset) - seen, 0)]), 0)
        left = []
        for rank in range(now.ranks):
            share = takeover.of_dealt_parts(saved, replace(now, rank=rank), list(sizes))
            for queue in share.queues:
                left.append(sum(sizes[n] - share.cursors.get(n, Cursor()).samples for n in queue))
        return max(length - self._steps_of(left), 0)


def _complain(report: Report) -> None:
    if report.was_replayed:
        raise RuntimeError(
            "The stream gives other samples than before the checkpoint was saved, so a resume "
            "would repeat some and miss others. Seed each generator of its own, and keep its data "
            "and, if it divides itself among the ranks, data_parallel_size as they were. Or give "
            f"it state_dict and load_state_dict. {takeover.LEAVE_THE_POSITION}"
        )
    warnings.warn(
        "After its state was loaded, the stream gave another sample than before the checkpoint. "
        "That is harmless if it augments with a generator of its own. If its data has changed, or "
        "its state is not whole, the rest of this epoch may repeat and miss samples.",
        stacklevel=2,
    )
