"""The user's loader as one rank iterates it, so that each sample counts once.

There are three cases:

- A map-style `DataLoader` is iterated with our sampler in place of its own (`samplers.py`).
- Any other iterable is a *stream*. If all ranks get the same batches from it, they take those in
  turn. The first batches tell.
- What the user has divided is left alone, though the ranks may get unequal numbers of batches.
"""

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_sharded.comm.agreement import extremes, value_of_rank
from lightning_sharded.comm.rng import isolated_rng, seed_all
from lightning_sharded.data import passes, upstream
from lightning_sharded.data.context import LoaderContext, Purpose
from lightning_sharded.data.passes import Counted, Pass
from lightning_sharded.data.peers import batch_fingerprint, count_samples
from lightning_sharded.data.samplers import RankBatches, Source, batch_size_of

_CPU = torch.device("cpu")
_EMPTY_STATE = {"state_dict": dict, "load_state_dict": id}


class RankLoader:
    """Iterates the user's own loader, whose attributes it shows and sets.

    Args:
        loader: Any iterable of batches.
        context: Its purpose, and what the run knows.
    """

    __slots__ = (
        *("original", "context", "batches", "changes", "longest", "is_even"),
        *("_is_stream", "_takes_turns", "_started", "_has_empty_state"),
    )

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.original: Any = loader.original if isinstance(loader, RankLoader) else loader
        self.context = context
        self.changes: dict[str, Any] = {}  # the attributes that the loader has while we iterate it
        self.batches: RankBatches | None = None
        self.longest, self.is_even = 0, False  # by `compare_with_other_ranks`
        is_torchs = isinstance(self.original, DataLoader)
        self._is_stream = not is_torchs or isinstance(self.original.dataset, IterableDataset)
        can_divide = context.divides and context.ranks.size > 1
        self._takes_turns: bool | None = None if self._is_stream and can_divide else False
        self._started: Iterator[Any] | None = None  # by a look at the stream's first batches
        self._has_empty_state = False
        if is_torchs:
            self._replace_samplers()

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
        if hasattr(loader, "state_dict"):  # That call may start the pass that we go on with.
            upstream.forget_iterator(loader)
            vars(loader).update(self.changes)
        else:
            self.changes |= upstream.NO_ITERATOR  # Persistent workers keep their sampler.

    def restore(self) -> None:
        """Give a stateful loader its own samplers back."""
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
        return self.changes[name] if name in self.changes else getattr(self.original, name)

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
        if not self._takes_turns:
            return max(length, self.longest)
        steps = length / self.context.ranks.size
        return math.floor(steps) if self._drops_last else math.ceil(steps)

    @property
    def _drops_last(self) -> bool:
        is_predicting = self.context.purpose is Purpose.PREDICT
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
        context.begin_pass()
        started, self._started = self._started, None
        batches = self._start() if started is None else started
        if (sampler := self.batches) is None:
            return Pass(self._shared_out(batches), context)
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
        with contextlib.ExitStack() as stack:
            if has_workers:
                stack.enter_context(self._seeding_workers())
            is_isolated = has_workers or context.interrupts_training
            if self._takes_turns is not False and not is_isolated:
                is_isolated = True
                if getattr(self.original, "generator", False) is None:
                    torch.empty((), dtype=torch.int64).random_()  # as a DataLoader on one device
            if is_isolated:
                # Peers must draw alike here, and a resume in mid-epoch as the first run did.
                is_by_epoch = context.purpose is Purpose.TRAIN and not self._is_stream
                seed = self._seed("start", epoch if is_by_epoch else first)
                stack.enter_context(isolated_rng(_CPU, seed))
            with self._changed():
                batches = iter(self.original)
        return self._fetched(batches, first, has_workers)

    @contextlib.contextmanager
    def _seeding_workers(self) -> Iterator[None]:
        context, given = self.context, self.original.worker_init_fn
        draws_alike = self._takes_turns is not False
        own = context.worker_init(given, 0 if draws_alike else context.ranks.rank)
        if context.seed_per_rank and not draws_alike:
            own = partial(_seed_worker, own, context.ranks.rank)
        self.original.worker_init_fn = own
        try:
            yield
        finally:
            self.original.worker_init_fn = given

    def _fetched(self, batches: Iterator[Any], number: int, has_workers: bool) -> Iterator[Any]:
        """Ranks that take turns must draw alike. Others may each have their own numbers."""
        context, end = self.context, object()
        while True:
            with contextlib.ExitStack() as stack:
                if not has_workers and (self._takes_turns is not False or context.seed_per_rank):
                    rank = context.ranks.rank if self._takes_turns is False else None
                    stack.enter_context(isolated_rng(_CPU, self._seed(number, rank)))
                with self._changed():
                    batch = next(batches, end)
            if batch is end:
                return
            number += 1
            yield batch

    def _count(self, batch: Any) -> int:
        return count_samples(batch, batch_size_of(self.original))

    # A stream, or what the user has divided.

    def _shared_out(self, batches: Iterator[Any]) -> Iterator[Counted]:
        if self._takes_turns is None:
            batches = self._compared(batches)
        if self._takes_turns:
            yield from passes.in_turn(batches, self._drops_last, self.context, self._count)
        else:
            may_be_uneven = self.asks_before_each_batch
            yield from passes.already_divided(batches, may_be_uneven, self.context, self._count)

    def look_ahead(self) -> None:
        """Find out now whether the ranks take a stream's batches in turn. A collective."""
        if self._takes_turns is not None:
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
            if everyones is None:
                break
            if len(set(everyones)) > 1 or not own[0]:  # 0 is for a batch that we cannot look into.
                self._takes_turns = False
                break
        else:
            self._takes_turns = True
        return chain(seen, batches)


class RankDataLoader(RankLoader, DataLoader[Any]):  # type: ignore[misc]
    """A `RankLoader` for code that expects a `DataLoader`."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Fabric's wrapper copies the attributes from here."""
        return vars(self.original) | self.changes


def for_this_rank(loader: Any, context: LoaderContext) -> RankLoader:
    """Return what to iterate in place of the user's loader."""
    return (RankDataLoader if isinstance(loader, DataLoader) else RankLoader)(loader, context)


def _seed_worker(then: Callable[[int], None] | None, rank: int, worker: int) -> None:
    seed_all(_CPU, zlib.crc32(f"{torch.initial_seed()} {rank}".encode()))
    if then is not None:
        then(worker)
