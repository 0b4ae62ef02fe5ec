"""Running the readers of a training stream on one rank, and keeping its position."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.comm.rng import PrivateStream, isolated_rng
from lightning_sharded.data.context import LoaderContext
from lightning_sharded.data.stream import takeover
from lightning_sharded.data.stream.choice import Settings
from lightning_sharded.data.stream.position import Position, dealt
from lightning_sharded.data.stream.reader import Reader, start_worker
from lightning_sharded.data.stream.tracked_pass import TrackedPass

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
        self.latest: TrackedPass | None = None  # the pass that was started last
        self._recent: list[TrackedPass] = []  # the two that were used last
        self._saved: list[Position] = []  # from which the next pass goes on
        self._persistent: DataLoader[Any] | None = None
        self._was_saved = False
        self._steps: int | None = None

    # Saving and resuming.

    def _note_use(self, used: TrackedPass) -> None:
        self._recent = [*(each for each in self._recent if each is not used), used][-2:]

    def _of_the_loop(self) -> TrackedPass | None:
        """A loop may look at a first batch in the middle of its pass."""
        if len(self._recent) == 2 and self._recent[1].was_a_look and self._recent[0].is_in_use:
            return self._recent[0]
        return self._recent[-1] if self._recent else None

    def state(self, batches_back: int = 0) -> SavedPositions:
        """Return the position for a checkpoint, as it was before the last so many batches."""
        self._was_saved, current = True, self._of_the_loop()
        positions = self._saved or ([current.position(batches_back)] if current else [])
        return [position.to_saved() for position in positions]

    def warn_if_never_saved(self) -> None:
        """Call it after a save of the user's own loop, which may have left the loader out."""
        is_in_pass = (current := self._of_the_loop()) and not current.position().is_over
        if is_in_pass and self._context.has_trained and not self._was_saved:
            warn_on_first_rank(
                "This checkpoint lacks the position of your stream, so a resume would train on its "
                "samples again. Add the loader to the state of fabric.save and fabric.load."
            )

    def resume(self, saved: SavedPositions) -> None:
        """Have the next pass go on from the positions of an earlier run's ranks."""
        self._saved = [Position.from_saved(each) for each in saved]
        self.latest, self._persistent, self._recent = None, None, []

    def require_can_resume(self) -> None:
        """Raise now what the next pass would. All ranks must call it."""
        self.compare_with_other_ranks()
        if self._saved and not self._saved[0].is_over:
            self._taken_over(self._saved, self._fresh((0, 0)))

    def undo_pass(self) -> None:
        """Have the next pass start where the latest one has."""
        self._saved = self._saved or (self.latest.resumed if self.latest else [])

    def _fresh(self, seeds: tuple[int, int]) -> Position:
        ranks, settings = self._context.ranks, self._settings
        rank, workers = ranks.rank, settings.workers
        readers, epoch = max(workers, 1), self._context.stream_epoch()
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
        if saved[0].plan.keys() != fresh.plan.keys():
            return None
        if not saved[0].is_dealt:
            raise takeover.divided_by_the_user(saved[0].ranks)
        parts = self.source.parts(saved[0].plan)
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
        """Start the `latest` pass and its workers, and return what its `read` does."""
        saved, self._saved, resumed, earlier = self._saved, [], list[Position](), None
        start = self._fresh((seed, rank_in_seeds))
        if saved and saved[0].is_over:
            earlier = self._lasting(saved, start)
        elif saved and (taken := self._taken_over(saved, start)) is not None:
            start, resumed = taken, saved
            self.source.take_up(start.plan)
        elif saved:
            warn_on_first_rank(
                "The stream has other data than when the checkpoint was saved, so it is read from "
                "its start."
            )
        self.latest = TrackedPass(start, resumed, self._context.window)
        self._note_use(self.latest)
        return self.latest.read(self._iterate(start, earlier))

    def hand_out(
        self, batches: Iterator[T], through: Callable[..., Iterator[Any]], is_sized: bool
    ) -> Iterator[T]:
        """As `TrackedPass.hand_out`, for the latest pass."""
        assert self.latest is not None
        # After a resume, the Trainer cannot tell the last batch by its count.
        looks_ahead = is_sized and bool(self.latest.resumed)
        return self.latest.hand_out(batches, through, looks_ahead, self._note_use)

    def warn_if_read_whole(self) -> None:
        """Call it if the ranks take the stream's batches in turn."""
        if self.source.why_whole:
            warn_on_first_rank(
                f"Each rank reads all of this stream, since its shards cannot be divided under "
                f"{self.source.why_whole}.",
                SlowPathWarning,
            )

    def _lasting(self, saved: list[Position], start: Position) -> Position | None:
        """A dataset lasts from pass to pass if it is on the rank, or in a persistent worker."""
        own = next((each for each in saved if each.rank == start.rank), saved[0])
        lasts = self.source.keeps_state and (start.workers == 0 or self._settings.is_persistent)
        is_same = own.workers == start.workers and (own.ranks == start.ranks or not own.is_users)
        return own if lasts and is_same else None

    def _iterate(self, start: Position, earlier: Position | None) -> Iterator[Any]:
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

    # Counting global batches.

    def steps_in_a_pass(self) -> int:
        """Return those of a stream whose parts are dealt, and have known sizes."""
        if self._steps is None:
            rounded = math.floor if self.drops_last else math.ceil
            sizes, batch = self.source.sizes(self._fresh((0, 0)).plan), self._settings.batch_size
            batches = sum(rounded(size / (batch or 1)) for size in sizes)
            self._steps = rounded(batches / self._context.ranks.size)
        return self._steps

    def steps_done(self) -> tuple[int, int] | None:
        """Return as how many a resumed pass's samples count, or None if the job has not changed.

        The second number is by how many its rest may be longer, as each worker ends on a short one.
        """
        if self.latest is None or not (saved := self.latest.resumed):
            return None
        now, sizes = self.latest.start, attrgetter("ranks", "batch_size", "workers")
        if sizes(saved[0]) == sizes(now):
            return None
        has_short_ends = now.batch_size != saved[0].batch_size and (now.is_dealt or now.workers > 1)
        done = takeover.samples_seen(saved) // ((now.batch_size or 1) * now.ranks)
        return done, len(now.queues) * has_short_ends
