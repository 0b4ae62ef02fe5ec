"""The user's loader as one rank iterates it, so that each sample counts once.

There are three cases:

- A map-style `DataLoader` is iterated with our sampler in place of its own (`samplers.py`).
- Any other iterable is a *stream* (`stream/`). In training, the ranks divide its files where we
  know them. Otherwise they take its batches in turn, if the first ones are the same on all ranks.
- What the user has divided is left alone, though the ranks may get unequal numbers of batches.
"""

import contextlib
import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_sharded.comm.agreement import extremes, value_of_rank
from lightning_sharded.comm.rng import PrivateStream, is_freshly_seeded, isolated_rng, seed_all
from lightning_sharded.data import passes, upstream
from lightning_sharded.data.context import LoaderContext, Purpose
from lightning_sharded.data.passes import Counted, Pass
from lightning_sharded.data.peers import batch_fingerprint, count_samples
from lightning_sharded.data.samplers import RankBatches, Source, batch_size_of, in_whole_windows
from lightning_sharded.data.stream import holders, takeover
from lightning_sharded.data.stream.choice import (
    divide_litdata,
    load_own_state,
    settings_of,
)
from lightning_sharded.data.stream.tracker import Tracker

Context = contextlib.AbstractContextManager[None]

_CPU = torch.device("cpu")
_EMPTY_STATE = {"state_dict": dict, "load_state_dict": id}
_STOCK_ITERATORS = ("sampler", "batch_sampler", *upstream.NO_ITERATOR)
_OWN_STATE = "sharded2d"  # in the state of a stream's loader


@dataclass
class _Progress:
    """What a stream's own state lacks."""

    draws: PrivateStream | None = None
    is_idle: bool = False  # It has ended, while those of other ranks go on.


class RankLoader:
    """Iterates the user's own loader, whose attributes it shows and sets.

    Args:
        loader: Any iterable of batches.
        context: Its purpose, and what the run knows.
    """

    __slots__ = (
        *("original", "context", "batches", "changes", "longest", "is_even", "tracker"),
        *("_is_stream", "_takes_turns", "_started", "_has_empty_state", "_progress", "_saved"),
    )

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.original: Any = loader.original if isinstance(loader, RankLoader) else loader
        self.context = context
        self.changes: dict[str, Any] = {}  # the attributes that the loader has while we iterate it
        self.batches: RankBatches | None = None
        self.longest, self.is_even = 0, False  # by `compare_with_other_ranks`
        is_torchs = isinstance(self.original, DataLoader)
        self._is_stream = not is_torchs or not _takes_our_sampler(self.original)
        self._takes_turns: bool | None = None if self._is_stream and self._can_divide else False
        self._started: Iterator[Any] | None = None  # by a look at the stream's first batches
        self._has_empty_state = False
        self._progress = _Progress()  # of the latest pass over a stream
        self._saved: _Progress | None = None  # where the next one goes on
        self.tracker: Tracker | None = None  # unless a stream's loader runs as it is
        if self._is_stream:
            self._choose_how_to_read()
        if is_torchs:
            self._replace_samplers()

    @property
    def _can_divide(self) -> bool:
        return self.context.divides and self.context.ranks.size > 1

    def _choose_how_to_read(self) -> None:
        loader, context = self.original, self.context
        is_evaluated = context.purpose in (Purpose.EVALUATE, Purpose.PREDICT)
        loaded = None if is_evaluated else holders.take_loaded_state(loader)
        if not is_evaluated and (not loaded or holders.is_ours(loaded)):
            settings = settings_of(loader, context.ranks, _AsItIs(self))
            self.tracker = None if settings is None else Tracker(settings, context)
        if self.tracker is None or self.tracker.source.keeps_state:
            if divide_litdata(loader, context.ranks, is_evaluated):
                self._takes_turns = False
        if self.tracker is not None:
            self.tracker.resume(loaded[holders.STREAM_KEY] if loaded else [])
            for holder in holders.holders_of(loader):
                # The Trainer's data module would load it too early, which LitData cannot take.
                if context.purpose is Purpose.ANY or not hasattr(holder, "restore"):
                    load = partial(self._resume_stream, holder=holder)
                    holders.redirect(holder, self._state_of_stream, load)

    def _replace_samplers(self) -> None:
        loader, context = self.original, self.context
        if not self._is_stream and context.purpose is not Purpose.PREDICT:
            source = Source.of(loader)
            is_whole = context.divides and not source.is_divided()
            if is_whole or source.is_torchs_share(context.ranks.size):
                self.batches = RankBatches(source, context)
                is_batched = loader.batch_sampler is not None
                self.changes["batch_sampler" if is_batched else "sampler"] = self.batches
                if is_batched and self.batches.batch_size is not None:
                    self.changes["sampler"] = self.batches.sampler
        if (
            hasattr(loader, "state_dict") and self.tracker is None
        ):  # That call may start the pass that we go on with.
            upstream.forget_iterator(loader)
            vars(loader).update(self.changes)
        else:
            self.changes |= upstream.NO_ITERATOR  # Persistent workers keep their sampler.

    def restore(self) -> None:
        """Give a stateful loader its own samplers and its own state back."""
        for holder in holders.holders_of(self.original) if self.tracker is not None else ():
            holders.redirect(holder)
        if self.batches is not None and hasattr(self.original, "state_dict"):
            source = self.batches.source
            own = {"batch_sampler": source.batches or source.sampler, "sampler": source.sampler}
            vars(self.original).update({name: own[name] for name in self.changes.keys() & own})

    def pass_as_stateful(self) -> None:
        """Give a loader with no state an empty one."""
        self._has_empty_state = not hasattr(self.original, "state_dict")

    def __getattr__(self, name: str) -> Any:
        if name in RankLoader.__slots__:
            raise AttributeError(name)
        if name in _EMPTY_STATE and self._has_empty_state:
            return _EMPTY_STATE[name]
        if name == "batch_sampler" and self.batches and self.batches.source.batches is None:
            if self.original.batch_sampler is not None:
                return self.batches.source.sampler  # The user's code may change its settings.
        if name in _EMPTY_STATE and self._is_stream:
            is_ours = self.tracker is not None and self.context.purpose is Purpose.ANY
            if is_ours or hasattr(self.original, name):
                return self._state_of_stream if name == "state_dict" else self._resume_stream
        return self.changes[name] if name in self.changes else getattr(self.original, name)

    # The state of a stream.

    def _state_of_stream(self) -> Any:
        if self.tracker is not None:
            return {holders.STREAM_KEY: self.tracker.state()}
        state, draws = self.original.state_dict(), self._progress.draws
        if not isinstance(state, dict) or self.context.ranks.size == 1:
            return state
        drawn = draws.state if draws is not None and draws.has_drawn else None
        own = {"draws": drawn, "is_idle": self._progress.is_idle, "is_whole": self._takes_turns}
        return state | {_OWN_STATE: own}

    def _resume_stream(self, state: Any, holder: Any = None) -> None:
        if holders.is_ours(state):
            if self.tracker is not None and state[holders.STREAM_KEY]:
                self.tracker.resume(state[holders.STREAM_KEY])
                self._started = None
            return
        if not hasattr(holder := holder or self.original, "load_state_dict"):
            return
        if self.tracker is not None:  # Only the loader itself can go on from a state of its own.
            self.restore()
            self.tracker, self._started = None, None
            is_divided = divide_litdata(self.original, self.context.ranks, False)
            self._takes_turns = None if self._can_divide and not is_divided else False
        if isinstance(state, dict) and _OWN_STATE in state:
            state = dict(state)
            own = state.pop(_OWN_STATE)
            draws = own["draws"] and PrivateStream.resumed(own["draws"])
            self._saved = _Progress(draws, own["is_idle"])
            self._progress = copy.deepcopy(self._saved)
        load_own_state(holder, state, self.context.ranks)

    def resume_at_another_size(self, states: list[Any]) -> bool:
        """Load a stream's own states of another number of ranks, and return whether that worked.

        Raises:
            RuntimeError: If they say that each rank had its own share.
        """
        own = states[0].get(_OWN_STATE, {}) if isinstance(states[0], dict) else {}
        if not self._is_stream or (len(states) > 1 and "is_whole" not in own):
            return False
        if own.get("is_whole") is not False:
            self._resume_stream(states[0])
            self.look_ahead()
            if self._takes_turns is not False or self.context.ranks.size == 1:
                return True
        raise takeover.divided_by_the_user(len(states), self.context.ranks.size)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RankLoader.__slots__:
            object.__setattr__(self, name, value)
        elif name in self.changes:
            self.changes[name] = value
        else:
            setattr(self.original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # A copy belongs to no run.

    @property
    def own_length(self) -> int | None:
        """The length of the loader as this rank iterates it, or None if it has none."""
        with self._changed():
            try:
                return len(self.original)
            except (TypeError, NotImplementedError):
                return None

    def __len__(self) -> int:
        if self.own_length is not None:
            self.look_ahead()
        if (length := self.own_length) is None:
            raise TypeError(f"This {type(self.original).__name__} has no len().")
        if self.tracker is not None and self.tracker.is_dealt:
            return self.tracker.steps_in_a_pass()
        if not self._takes_turns:
            return max(length, self.longest)
        steps = length / self.context.ranks.size
        return math.floor(steps) if self._drops_last else math.ceil(steps)

    @property
    def _drops_last(self) -> bool:
        is_predicting = self.context.purpose is Purpose.PREDICT
        if self.tracker is not None and self.tracker.is_dealt:
            return self.tracker.drops_last
        return bool(getattr(self.original, "drop_last", False)) and not is_predicting

    def compare_with_other_ranks(self) -> None:
        """Take the length of the rank with most batches, so that all loops end alike.

        A sampler with a generator of its own takes rank 0's state of it. All ranks must call it.
        """
        if self.batches is not None and (generator := self.batches.generator) is not None:
            generator.set_state(
                value_of_rank(generator.get_state(), 0, self.context.mesh.world.control)
            )
        elif self.batches is None:
            if self.tracker is not None and self.tracker.is_dealt is None:
                source, world = self.tracker.source, self.context.mesh.world.control
                source.seed = value_of_rank(source.seed, 0, world)
            own = -1 if (length := self.own_length) is None else length
            shortest, self.longest = extremes(own, self.context.ranks.control)
            self.is_even = shortest == self.longest and not self._is_stream

    @property
    def asks_before_each_batch(self) -> bool:
        """Whether, in training, the ranks must ask each other if any has a batch left."""
        is_ours = self.batches is not None or self._takes_turns is not False
        return not (is_ours or self.context.ranks.size == 1 or self.is_even)

    def __iter__(self) -> Pass:
        context = self.context
        if self.batches is not None and context.was_a_peek():
            self.batches.next_epoch -= 1
        if self.tracker is not None and context.was_a_peek() and self._started is None:
            self.tracker.undo_pass()
        context.begin_pass()
        started, self._started = self._started, None
        batches = self._start() if started is None else started
        saved, self._saved = self._saved, None
        if saved is not None and saved.is_idle:  # The loader itself would start again.
            batches = iter(())
        if (sampler := self.batches) is None:
            windows = partial(in_whole_windows, size=context.window if self._drops_last else 1)
            if (tracker := self.tracker) is None:
                return Pass(windows(self._shared_out(batches, saved is not None)), context)
            own = self._shared_out(batches, bool(tracker.resumed))
            return Pass(tracker.hand_out(own, windows), context)
        counts, sampler.sample_counts = sampler.sample_counts, None
        return Pass(
            passes.from_our_sampler(batches, sampler, counts, context, self._count), context
        )

    # The user's loader, with our samplers and random numbers.

    @contextlib.contextmanager
    def _changed(self) -> Iterator[None]:
        if not (isinstance(self.original, DataLoader) and self.changes):
            yield
            return
        attributes = vars(self.original)
        own = {name: attributes[name] for name in self.changes if name in attributes}
        attributes.update(self.changes)
        try:
            yield
        finally:
            self.changes.update({name: attributes.pop(name) for name in self.changes})
            attributes.update(own)

    def _seed(self, *position: object) -> int:
        context = self.context
        where = context.seeds().noise, context.purpose.name, context.number, *position
        return zlib.crc32(repr(where).encode())

    def _start(self) -> Iterator[Any]:
        """Start a pass at once, since that draws a seed and starts the workers."""
        context, has_workers = self.context, bool(getattr(self.original, "num_workers", 0))
        first, epoch = context.batches_before(), context.epoch()
        rank = context.ranks.rank if self._takes_turns is False else 0  # for the workers' seeds
        if self.tracker is not None:
            self.tracker.compare_with_other_ranks()
            if not isinstance(self.tracker.source.dataset, _AsItIs) and not self.original.generator:
                _draw_base_seed()
            return self.tracker.start(self._seed("start", first), rank)
        draws_apart = has_workers or context.seed_per_rank or self._takes_turns is not False
        with contextlib.ExitStack() as stack:
            if has_workers:
                stack.enter_context(self._seeding_workers(rank))
            if draws_apart or context.interrupts_training:
                # Peers must draw alike here, and a resume in mid-epoch as the first run did.
                is_by_epoch = context.purpose is Purpose.TRAIN and not self._is_stream
                seed = self._seed("start", epoch if is_by_epoch else first)
                stack.enter_context(isolated_rng(_CPU, seed))
            with self._changed():
                batches = iter(self.original)
            has_drawn = draws_apart and not is_freshly_seeded(_CPU)
        if has_drawn and not context.interrupts_training:
            _draw_base_seed()
        drawing: Iterator[Context] = itertools.repeat(contextlib.nullcontext())
        if self._is_stream and draws_apart and not has_workers:
            # Ranks draw alike, whether they take turns or the stream divides itself by its draws.
            draws = copy.copy(self._saved and self._saved.draws) or PrivateStream(self._seed(first))
            self._progress.draws = draws
            drawing = iter(draws.drawing, None)
        elif context.seed_per_rank and not has_workers:
            seeds = (self._seed(number, context.ranks.rank) for number in itertools.count(first))
            drawing = (isolated_rng(_CPU, seed) for seed in seeds)
        return self._fetched(batches, drawing)

    @contextlib.contextmanager
    def _seeding_workers(self, rank: int) -> Iterator[None]:
        context, given = self.context, self.original.worker_init_fn
        own = context.worker_init(given, rank)
        if context.seed_per_rank and not self._is_stream:
            own = partial(_seed_worker, own, context.ranks.rank)
        self.original.worker_init_fn = own
        try:
            yield
        finally:
            self.original.worker_init_fn = given

    def iterate_as_it_is(self) -> Iterator[Any]:
        """Return the batches of a loader of unknown kind, for our reader to count."""
        assert self.tracker is not None and self.tracker.position is not None
        with contextlib.ExitStack() as stack:
            if getattr(self.original, "num_workers", 0):
                stack.enter_context(self._seeding_workers(self.tracker.position.seeds[1]))
            with self._changed():
                batches = iter(self.original)
        return self._fetched(batches, itertools.repeat(contextlib.nullcontext()))

    def _fetched(self, batches: Iterator[Any], drawing: Iterator[Context]) -> Iterator[Any]:
        end = object()
        for generators in drawing:
            with generators, self._changed():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch

    def _count(self, batch: Any) -> int:
        return count_samples(batch, batch_size_of(self.original))

    # A stream, or what the user has divided.

    def _shared_out(self, batches: Iterator[Any], is_resumed: bool) -> Iterator[Counted]:
        tracker = self.tracker
        is_dealt = tracker is not None and tracker.is_dealt
        if self._takes_turns is None and not is_dealt:
            batches = self._compared(batches)
        if tracker is not None:
            is_users = not is_dealt and self._takes_turns is False and self.context.ranks.size > 1
            batches = tracker.follow(batches, is_users)
        if is_dealt:
            yield from passes.evened_out(batches, self._drops_last, self.context, self._count)
        elif self._takes_turns:
            yield from passes.in_turn(batches, self._drops_last, self.context, self._count)
        else:
            is_uneven, context = self.asks_before_each_batch, self.context
            for batch, samples in passes.already_divided(
                batches, is_uneven, is_resumed, context, self._count
            ):
                self._progress.is_idle = not samples
                yield batch, samples
            self._progress.is_idle = False

    def look_ahead(self) -> None:
        """Find out now whether the ranks take a stream's batches in turn. A collective."""
        if (tracker := self.tracker) is not None:
            tracker.compare_with_other_ranks()
            if self._takes_turns is None and not tracker.is_dealt:
                self._started = self._compared(self._started or self._start())
        if self._takes_turns is not None or tracker is not None:
            return
        state = self.original.state_dict() if hasattr(self.original, "state_dict") else None
        state = copy.deepcopy(state)
        batches = self._compared(self._start() if self._started is None else self._started)
        if state is None:
            self._started = batches  # It may be one that cannot start again.
        else:
            self.original.load_state_dict(state)

    def _compared(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Find out whether all ranks get the same batches, and return all of this rank's."""
        seen: list[Any] = []
        for count in (1, self.context.ranks.size - 1):  # One batch may be equal by chance.
            seen += islice(batches, count)
            own = batch_fingerprint(seen), len(seen), self.own_length
            everyones = self.context.exchange("the start of a stream", own)
            if everyones is None or not any(found for _, found, _ in everyones):
                break
            if len(set(everyones)) > 1 or not own[0]:  # 0 is for a batch that we cannot look into.
                self._takes_turns = False
                break
        else:
            self._takes_turns = True
        return chain(seen, batches)


class _AsItIs:
    def __init__(self, loader: RankLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._loader.iterate_as_it_is()

    def __len__(self) -> int:
        return len(self._loader.original)


class RankDataLoader(RankLoader, DataLoader[Any]):  # type: ignore[misc]
    """A `RankLoader` for code that expects a `DataLoader`."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Fabric's wrapper copies the attributes from here."""
        return vars(self.original) | self.changes


def for_this_rank(loader: Any, context: LoaderContext) -> RankLoader:
    """Return what to iterate in place of the user's loader."""
    return (RankDataLoader if isinstance(loader, DataLoader) else RankLoader)(loader, context)


def _takes_our_sampler(loader: DataLoader[Any]) -> bool:
    """A subclass may keep one iterator from its constructor on, as YOLO's and timm's do."""
    attributes = vars(loader).items()
    is_running = any(isinstance(v, Iterator) for k, v in attributes if k not in _STOCK_ITERATORS)
    return not (is_running or isinstance(loader.dataset, IterableDataset))


def _draw_base_seed() -> None:
    """As a DataLoader does on one device. So the next run has other seeds."""
    torch.empty((), dtype=torch.int64).random_()


def _seed_worker(then: Callable[[int], None] | None, rank: int, worker: int) -> None:
    seed_all(_CPU, zlib.crc32(f"{torch.initial_seed()} {rank}".encode()))
    if then is not None:
        then(worker)
