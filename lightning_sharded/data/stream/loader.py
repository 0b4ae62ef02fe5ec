"""A stream as one rank iterates it.

In training, a `Tracker` reads it and keeps its position. In evaluation, and where only the loader
itself can load its state, the loader runs as it is. Unless the tracker deals out its parts, the
ranks compare their first batches. If those are equal, they take the batches in turn.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_sharded.comm.agreement import value_of_rank
from lightning_sharded.comm.rng import PrivateStream
from lightning_sharded.data import passes, upstream
from lightning_sharded.data.context import LoaderContext, Purpose
from lightning_sharded.data.loaders import Context, RankDataLoader, RankLoader, draw_base_seed
from lightning_sharded.data.passes import Counted, Pass
from lightning_sharded.data.peers import batch_fingerprint
from lightning_sharded.data.stream import holders, takeover
from lightning_sharded.data.stream.choice import divide_litdata, load_own_state, settings_of
from lightning_sharded.data.stream.tracked_pass import TrackedPass
from lightning_sharded.data.stream.tracker import SavedPositions, Tracker

_STOCK_ITERATORS = ("sampler", "batch_sampler", *upstream.NO_ITERATOR)
_OWN_STATE = "sharded2d"  # in the state of a loader that runs as it is


@dataclass
class _Progress:
    """What the state of a loader that runs as it is lacks."""

    draws: PrivateStream | None = None
    is_idle: bool = False  # It has ended, while those of other ranks go on.


class StreamLoader(RankLoader):
    """A `RankLoader` for any iterable that cannot take our sampler."""

    __slots__ = ("_progress", "_saved", "_started", "_takes_turns")
    is_stream = True

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self._progress = _Progress()  # of the latest pass
        self._saved: _Progress | None = None  # where the next one goes on
        is_evaluated = context.purpose in (Purpose.EVALUATE, Purpose.PREDICT)
        loaded = None if is_evaluated else holders.take_loaded_state(self.original)
        self._choose(may_track=not is_evaluated and (not loaded or holders.is_ours(loaded)))
        if holders.is_ours(loaded):
            self._load_state(loaded)

    def _choose(self, may_track: bool) -> None:
        loader, context, ranks = self.original, self.context, self.context.ranks
        self.restore()
        settings = settings_of(loader, ranks, _AsItIs(self)) if may_track else None
        self.tracker = None if settings is None else Tracker(settings, context)
        self._started: Iterator[Any] | None = None  # by a look at the first batches
        self._takes_turns: bool | None = None if context.divides and ranks.size > 1 else False
        if self.tracker is None or self.tracker.source.keeps_state:
            is_evaluated = context.purpose in (Purpose.EVALUATE, Purpose.PREDICT)
            if divide_litdata(loader, ranks, is_evaluated):
                self._takes_turns = False
        for holder in holders.holders_of(loader) if self.tracker is not None else ():
            # The Trainer's data module would load it too early, which LitData cannot take.
            if context.purpose is Purpose.ANY or not hasattr(holder, "restore"):
                holders.redirect(holder, self._state, partial(self._load_state, holder=holder))

    @override
    def restore(self) -> None:
        for holder in holders.holders_of(self.original) if self.tracker is not None else ():
            holders.redirect(holder)

    # Its state.

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            is_ours = self.tracker is not None and self.context.purpose is Purpose.ANY
            if is_ours or hasattr(self.original, name):
                return self._state if name == "state_dict" else self._load_state
        return super().__getattr__(name)

    def _state(self) -> Any:
        if self.tracker is not None:
            return {holders.STREAM_KEY: self.tracker.state()}
        state, draws = self.original.state_dict(), self._progress.draws
        if not isinstance(state, dict) or self.context.ranks.size == 1:
            return state
        drawn = draws.state if draws is not None and draws.has_drawn else None
        own = {"draws": drawn, "is_idle": self._progress.is_idle, "is_whole": self._takes_turns}
        return state | {_OWN_STATE: own}

    def _load_state(self, state: Any, holder: Any = None) -> None:
        if holders.is_ours(state):
            if self.tracker is not None and state[holders.STREAM_KEY]:
                self.tracker.resume(state[holders.STREAM_KEY])
                self._started = None
            return
        if not hasattr(holder := self.original if holder is None else holder, "load_state_dict"):
            return
        if self.tracker is not None:  # Only the loader itself can go on from a state of its own.
            self._choose(may_track=False)
        if isinstance(state, dict) and _OWN_STATE in state:
            state = dict(state)
            own = state.pop(_OWN_STATE)
            draws = own["draws"] and PrivateStream.resumed(own["draws"])
            self._saved = _Progress(draws, own["is_idle"])
            self._progress = copy.deepcopy(self._saved)
        load_own_state(holder, state, self.context.ranks)

    def resume_from(self, saved: SavedPositions) -> None:
        """Go on from these positions, whatever the user has loaded. All ranks must call it."""
        if self.tracker is None:
            holders.forget_loaded_state(self.original)
            self._choose(may_track=True)
        if self.tracker is not None:
            self.tracker.resume(saved)
            self.tracker.require_can_resume()  # Lightning's teardown hides an error in `iter`.

    def resume_at_another_size(self, states: list[Any]) -> bool:
        """Load the loader's own states of another number of ranks, and return whether that worked.

        Raises:
            RuntimeError: If they say that each rank had its own share.
        """
        own = states[0].get(_OWN_STATE, {}) if isinstance(states[0], dict) else {}
        if len(states) > 1 and "is_whole" not in own:
            return False
        if own.get("is_whole") is not False:
            self._load_state(states[0])
            self.look_ahead()
            if self._takes_turns is not False or self.context.ranks.size == 1:
                return True
        raise takeover.divided_by_the_user(len(states))

    # How the ranks share it.

    @property
    def _is_dealt(self) -> bool:
        return self.tracker is not None and bool(self.tracker.is_dealt)

    def __len__(self) -> int:
        if self.own_length is not None:
            self.look_ahead()
        length = super().__len__()
        if self.tracker is not None and self._is_dealt:
            return self.tracker.steps_in_a_pass()
        if not self._takes_turns:
            return length
        steps = length / self.context.ranks.size
        return math.floor(steps) if self._drops_last else math.ceil(steps)

    @property
    @override
    def _drops_last(self) -> bool:
        return self.tracker.drops_last if self.tracker and self._is_dealt else super()._drops_last

    @override
    def compare_with_other_ranks(self) -> None:
        if self.tracker is not None and self.tracker.is_dealt is None:
            source = self.tracker.source
            source.seed = value_of_rank(source.seed, 0, self.context.mesh.world.control)
        super().compare_with_other_ranks()
        self.is_even = False  # A stream's length may be a guess.

    @override
    def look_ahead(self) -> None:
        if self.tracker is not None:
            self.tracker.compare_with_other_ranks()
        if self._takes_turns is not None or self._is_dealt:
            return
        is_stateful = self.tracker is None and hasattr(self.original, "state_dict")
        state = copy.deepcopy(self.original.state_dict()) if is_stateful else None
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

    # A pass.

    def __iter__(self) -> Pass:
        context, tracker = self.context, self.tracker
        if tracker is not None and context.was_a_peek() and self._started is None:
            tracker.undo_pass()
        context.begin_pass()
        started, self._started = self._started, None
        batches = self._start() if started is None else started
        saved, self._saved = self._saved, None
        if saved is not None and saved.is_idle:  # The loader itself would start again.
            batches = iter(())
        if tracker is None or tracker.latest is None:
            return Pass(self._in_windows(self._shared_out(batches, saved is not None)), context)
        own = self._shared_out(batches, bool(tracker.latest.resumed), tracker.latest)
        is_counted = context.purpose is Purpose.TRAIN and self.own_length is not None
        return Pass(tracker.hand_out(own, self._in_windows, is_counted), context)

    def _shared_out(
        self, batches: Iterator[Any], is_resumed: bool, tracked: TrackedPass | None = None
    ) -> Iterator[Counted]:
        context, is_dealt = self.context, self._is_dealt
        if self._takes_turns is None and not is_dealt:
            batches = self._compared(batches)
        is_users = not is_dealt and self._takes_turns is False and context.ranks.size > 1
        if tracked is not None:
            batches = tracked.follow(batches, is_users)
        if is_dealt:
            yield from passes.evened_out(batches, self._drops_last, context, self._count)
        elif self._takes_turns:
            if self.tracker is not None:
                self.tracker.warn_if_read_whole()
            yield from passes.in_turn(batches, self._drops_last, context, self._count)
        else:
            for own in passes.already_divided(batches, is_users, is_resumed, context, self._count):
                self._progress.is_idle = not own[1]
                yield own
            self._progress.is_idle = False

    @property
    @override
    def _rank_in_seeds(self) -> int:
        return self.context.ranks.rank if self._takes_turns is False else 0

    @property
    @override
    def _draws_apart(self) -> bool:
        return super()._draws_apart or self._takes_turns is not False

    @override
    def _start(self) -> Iterator[Any]:
        context, tracker = self.context, self.tracker
        if tracker is None:
            return super()._start()
        tracker.compare_with_other_ranks()
        if not isinstance(tracker.source.dataset, _AsItIs) and self.original.generator is None:
            draw_base_seed()
        when = context.stream_epoch() if context.epoch() is None else context.batches_before()
        return tracker.start(self._seed("start", when), self._rank_in_seeds)

    @override
    def _drawing(self, first: int) -> Iterator[Context]:
        """Ranks draw alike, whether they take turns or the stream divides itself by its draws."""
        draws = copy.copy(self._saved and self._saved.draws) or PrivateStream(self._seed(first))
        self._progress.draws = draws
        return iter(draws.drawing, None)

    def iterate_as_it_is(self) -> Iterator[Any]:
        """Return the batches of a loader of unknown kind, for the tracker's reader to count."""
        assert self.tracker is not None and self.tracker.latest is not None
        return self._fetched(self._own_iterator(self.tracker.latest.start.seeds[1]))


class _AsItIs:
    def __init__(self, loader: StreamLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._loader.iterate_as_it_is()


class StreamDataLoader(StreamLoader, RankDataLoader):  # type: ignore[misc]
    """A `StreamLoader` for code that expects a `DataLoader`."""

    __dict__ = vars(RankDataLoader)["__dict__"]  # Python would give this class a plain one.


def for_this_rank(loader: Any, context: LoaderContext) -> RankLoader:
    """Return what to iterate in place of the user's loader."""
    loader = loader.original if isinstance(loader, RankLoader) else loader
    if not isinstance(loader, DataLoader):
        return StreamLoader(loader, context)
    return (RankDataLoader if _takes_our_sampler(loader) else StreamDataLoader)(loader, context)


def _takes_our_sampler(loader: DataLoader[Any]) -> bool:
    """A subclass may keep one iterator from its constructor on, as YOLO's and timm's do."""
    attributes = vars(loader).items()
    is_running = any(isinstance(v, Iterator) for k, v in attributes if k not in _STOCK_ITERATORS)
    return not (is_running or isinstance(loader.dataset, IterableDataset))
