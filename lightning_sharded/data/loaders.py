"""The user's loader as one rank iterates it, so that each sample counts once.

There are three cases:

- A map-style `DataLoader` is iterated with our sampler in place of its own (`samplers.py`).
- Any other iterable is a *stream*, which has a subclass in `stream/loader.py`.
- What the user has divided is left alone, though the ranks may get unequal numbers of batches.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from types import MemberDescriptorType
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_sharded.comm.agreement import extremes, value_of_rank
from lightning_sharded.comm.rng import is_freshly_seeded, isolated_rng, seed_all
from lightning_sharded.data import passes, upstream
from lightning_sharded.data.context import LoaderContext, Purpose
from lightning_sharded.data.passes import Pass
from lightning_sharded.data.peers import count_samples
from lightning_sharded.data.samplers import RankBatches, Source, batch_size_of, in_whole_windows
from lightning_sharded.data.stream.tracker import Tracker

Context = contextlib.AbstractContextManager[None]

_CPU = torch.device("cpu")
_EMPTY_STATE = {"state_dict": dict, "load_state_dict": id}


class RankLoader:
    """Iterates the user's own loader, whose attributes it shows and sets.

    Args:
        loader: Any iterable of batches.
        context: Its purpose, and what the run knows.
    """

    __slots__ = (
        *("original", "context", "batches", "changes", "longest", "is_even", "tracker"),
        "_has_empty_state",
    )
    is_stream = False

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.original: Any = loader
        self.context = context
        self.changes: dict[str, Any] = {}  # the attributes that the loader has while we iterate it
        self.batches: RankBatches | None = None
        self.tracker: Tracker | None = None  # of a stream, unless its loader runs as it is
        self.longest, self.is_even = 0, False  # by `compare_with_other_ranks`
        self._has_empty_state = False
        if isinstance(loader, DataLoader):
            self._replace_samplers()

    def _replace_samplers(self) -> None:
        loader, context = self.original, self.context
        if not self.is_stream and context.purpose is not Purpose.PREDICT:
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
        """Give a stateful loader back what we have replaced."""
        if self.batches is not None and hasattr(self.original, "state_dict"):
            source = self.batches.source
            own = {"batch_sampler": source.batches or source.sampler, "sampler": source.sampler}
            vars(self.original).update({name: own[name] for name in self.changes.keys() & own})

    def pass_as_stateful(self) -> None:
        """Give a loader with no state an empty one."""
        self._has_empty_state = not hasattr(self.original, "state_dict")

    def _is_slot(self, name: str) -> bool:
        return isinstance(getattr(type(self), name, None), MemberDescriptorType)

    def __getattr__(self, name: str) -> Any:
        if self._is_slot(name):
            raise AttributeError(name)
        if name in _EMPTY_STATE and self._has_empty_state:
            return _EMPTY_STATE[name]
        if name == "batch_sampler" and self.batches and self.batches.source.batches is None:
            if self.original.batch_sampler is not None:
                return self.batches.source.sampler  # The user's code may change its settings.
        return self.changes[name] if name in self.changes else getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_slot(name):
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
        if (length := self.own_length) is None:
            raise TypeError(f"This {type(self.original).__name__} has no len().")
        return max(length, self.longest)

    @property
    def _drops_last(self) -> bool:
        is_predicting = self.context.purpose is Purpose.PREDICT
        return bool(getattr(self.original, "drop_last", False)) and not is_predicting

    def look_ahead(self) -> None:
        """Find out now whether the ranks take a stream's batches in turn. A collective."""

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
            self.is_even = shortest == self.longest

    def __iter__(self) -> Pass:
        context = self.context
        if self.batches is not None and context.was_a_peek():
            self.batches.next_epoch -= 1
        context.begin_pass()
        batches = self._start()
        if (sampler := self.batches) is None:
            is_uneven = context.ranks.size > 1 and not self.is_even
            own = passes.already_divided(batches, is_uneven, False, context, self._count)
            return Pass(self._in_windows(own), context)
        counts, sampler.sample_counts = sampler.sample_counts, None
        return Pass(
            passes.from_our_sampler(batches, sampler, counts, context, self._count), context
        )

    def _in_windows(self, batches: Iterator[Any]) -> Iterator[Any]:
        return in_whole_windows(batches, self.context.window if self._drops_last else 1)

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

    @property
    def _has_workers(self) -> bool:
        return bool(getattr(self.original, "num_workers", 0))

    @property
    def _draws_apart(self) -> bool:
        """Whether the loader draws from other generators than the global ones."""
        return self._has_workers or self.context.seed_per_rank

    @property
    def _rank_in_seeds(self) -> int:
        return self.context.ranks.rank

    def _start(self) -> Iterator[Any]:
        """Start a pass at once, since that draws a seed and starts the workers."""
        context, draws_apart = self.context, self._draws_apart
        first, epoch = context.batches_before(), context.epoch()
        with contextlib.ExitStack() as stack:
            if draws_apart or context.interrupts_training:
                # Peers must draw alike here, and a resume in mid-epoch as the first run did.
                is_by_epoch = context.purpose is Purpose.TRAIN and not self.is_stream
                seed = self._seed("start", epoch if is_by_epoch else first)
                stack.enter_context(isolated_rng(_CPU, seed))
            batches = self._own_iterator(self._rank_in_seeds)
            has_drawn = draws_apart and not is_freshly_seeded(_CPU)
        if has_drawn and not context.interrupts_training:
            draw_base_seed()
        if draws_apart and not self._has_workers:
            return self._fetched(batches, self._drawing(first))
        return self._fetched(batches)

    def _drawing(self, first: int) -> Iterator[Context]:
        """Return the generators for each batch that is loaded on the rank itself."""
        seeds = (self._seed(number, self.context.ranks.rank) for number in itertools.count(first))
        return (isolated_rng(_CPU, seed) for seed in seeds)

    def _own_iterator(self, rank_in_seeds: int) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            if self._has_workers:
                context, given = self.context, self.original.worker_init_fn
                own = context.worker_init(given, rank_in_seeds)
                if context.seed_per_rank and not self.is_stream:
                    own = partial(_seed_worker, own, context.ranks.rank)
                self.original.worker_init_fn = own
                stack.callback(setattr, self.original, "worker_init_fn", given)
            stack.enter_context(self._changed())
            return iter(self.original)

    def _fetched(
        self, batches: Iterator[Any], drawing: Iterator[Context] | None = None
    ) -> Iterator[Any]:
        end = object()
        for generators in drawing or itertools.repeat(contextlib.nullcontext()):
            with generators, self._changed():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch

    def _count(self, batch: Any) -> int:
        return count_samples(batch, batch_size_of(self.original))


class RankDataLoader(RankLoader, DataLoader[Any]):  # type: ignore[misc]
    """A `RankLoader` for code that expects a `DataLoader`."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Fabric's wrapper copies the attributes from here."""
        return vars(self.original) | self.changes


def draw_base_seed() -> None:
    """Draw what a DataLoader draws on one device, so that the next run has other seeds."""
    torch.empty((), dtype=torch.int64).random_()


def _seed_worker(then: Callable[[int], None] | None, rank: int, worker: int) -> None:
    seed_all(_CPU, zlib.crc32(f"{torch.initial_seed()} {rank}".encode()))
    if then is not None:
        then(worker)
