"""One iteration of a loader on one rank: which batches it hands out, and how many samples count.

A training step needs all ranks. So a rank with no batch left is *idle*: it repeats one, which
counts as a batch of no samples.
"""

import copy
import itertools
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_sharded.comm.agreement import receive_object, send_object
from lightning_sharded.data.context import LoaderContext, Purpose
from lightning_sharded.data.samplers import RankBatches
from lightning_sharded.tensors.upstream import tree_map

Counted = tuple[Any, int]  # a batch, and its number of samples
Count = Callable[[Any], int]


class Pass(Iterator[Any]):
    """Hands out the batches, and tells the loader's context of each."""

    samples = 0  # of the latest batch

    def __init__(self, batches: Iterator[Counted], context: LoaderContext) -> None:
        self._batches, self._context = batches, context

    def __next__(self) -> Any:
        self._context.before_fetch(self)
        batch, self.samples = next(self._batches)
        self._context.on_batch(self, batch, self.samples)
        return batch


def from_our_sampler(
    batches: Iterator[Any],
    sampler: RankBatches,
    counts: deque[int | None] | None,
    context: LoaderContext,
    count: Count,
) -> Iterator[Counted]:
    """Yield the batches of a map-style loader. `counts` is where its sampler notes their sizes."""
    has_batches = False
    for batch in batches:
        # A subclass whose `__iter__` is a generator starts its sampler only with a batch.
        counts = sampler.sample_counts if counts is None else counts
        samples = counts.popleft() if counts else None
        if samples != 0 or context.is_training(has_batches):
            has_batches = True
            yield batch, count(batch) if samples is None else samples
    if sampler.may_be_uneven:
        _wait_for_others(context)


def in_turn(
    batches: Iterator[Any], drops_last: bool, context: LoaderContext, count: Count
) -> Iterator[Counted]:
    """Yield this rank's turns of the batches that all ranks get."""
    ranks, rank, has_batches = context.ranks.size, context.ranks.rank, False
    context.is_spare = False
    while True:
        kept, found = None, 0
        for found, batch in enumerate(itertools.islice(batches, ranks), start=1):
            kept = batch if found in (1, rank + 1) else kept
        if found == 0 or (found < ranks and drops_last):
            return
        # Code at the end of an evaluation often fails on a rank that has had no batch.
        is_evaluating = context.purpose in (Purpose.EVALUATE, Purpose.PREDICT)
        context.is_spare = found <= rank and is_evaluating and not has_batches
        if found > rank:
            yield kept, count(kept)
        elif context.is_spare or context.is_training(has_batches):
            yield kept, 0
        has_batches = True
        if found < ranks:
            _wait_for_others(context)
            return


def already_divided(
    batches: Iterator[Any],
    may_be_uneven: bool,
    is_resumed: bool,
    context: LoaderContext,
    count: Count,
) -> Iterator[Counted]:
    """Yield this rank's own batches. In training, repeats follow until no rank has one left."""
    end = object()
    first: list[Any] = []  # a copy of the batch to repeat
    for index in itertools.count():
        batch = next(batches, end)
        if index == 0 and batch is not end and may_be_uneven:
            first = [_copied(batch)]
        has_batch = [batch is not end]
        # In the user's own loop, a first batch may be one that rank 0 alone looks at.
        may_ask = index > 0 or is_resumed or context.purpose is Purpose.TRAIN
        if may_be_uneven and may_ask and context.is_training(index > 0):
            has_batch = context.exchange("the next batch", batch is not end) or has_batch
        if not any(has_batch):
            break
        if index == 0 and not all(has_batch):
            lent = context.exchange("a batch to repeat", first) or []
            first = first or next(filter(None, lent))
        yield (_copied(first[0]), 0) if batch is end else (batch, count(batch))
    if may_be_uneven:
        _wait_for_others(context)


def evened_out(
    batches: Iterator[Any], drops_last: bool, context: LoaderContext, count: Count
) -> Iterator[Counted]:
    """Yield this rank's own batches, and then those that ranks with more send to it.

    So each global batch is full until the last, however unequal the ranks' parts of a stream are.
    """
    ranks, rank = context.ranks.size, context.ranks.rank
    readers = list(range(ranks))  # the ranks that may have a batch left
    for index in itertools.count():
        held, counts = list[Any](), [0] * ranks
        while readers and (missing := ranks - sum(counts)):
            more = Counter(itertools.islice(itertools.cycle(readers), missing))
            held += itertools.islice(batches, more[rank])
            # Before the exchange, so that no rank waits for a batch that cannot be sent.
            spare = [pickle.dumps(batch) for batch in held[1:]]
            if (now := context.exchange("the next batch", len(held))) is None:
                yield from ((batch, count(batch)) for batch in held)
                if not held:
                    return
                break
            readers = [each for each in readers if now[each] == counts[each] + more[each]]
            counts = now
        else:
            if sum(counts) == 0 or (sum(counts) < ranks and drops_last):
                return
            givers = [each for each in range(ranks) for _ in range(counts[each] - 1)]
            takers = [each for each in range(ranks) if not counts[each]]
            for giver, taker in zip(givers, takers, strict=False):
                if rank == giver:
                    send_object(spare.pop(0), taker, context.ranks.control)
                elif rank == taker:
                    held = [pickle.loads(receive_object(giver, context.ranks.control))]
            if sum(counts) < ranks and context.is_training(index > 0):
                lender = counts.index(max(counts))
                lent = context.exchange("a batch to repeat", held[:1] if rank == lender else [])
                if lent and not held:
                    yield lent[lender][0], 0
            yield from ((batch, count(batch)) for batch in held[:1])
            if sum(counts) < ranks:
                _wait_for_others(context)
                return


def _wait_for_others(context: LoaderContext) -> None:
    """In the user's own loop, a sync after the loader must not meet another rank's inside it."""
    if context.purpose is Purpose.ANY:
        context.lockstep.wait_for_loaders()


def _copied(batch: Any) -> Any:
    """With the same memory. A step may take entries out of its batch."""
    return tree_map(
        lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else copy.copy(leaf), batch
    )
