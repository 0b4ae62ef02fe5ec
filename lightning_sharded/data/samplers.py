"""Dealing a map-style dataset out to the data-parallel ranks.

An epoch is one order of items, which is the same for any number of ranks. It is cut into global
batches, and the ranks take the items of each in turn. An item is a sample, or a whole batch where
the user's own batch sampler makes those.
"""

import copy
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from lightning_sharded.comm.rng import PrivateStream
from lightning_sharded.data.context import LoaderContext, Purpose

T = TypeVar("T")

_PLAIN_BATCHES = (BatchSampler.__module__, "torchdata.stateful_dataloader.sampler")


class Resumed(NamedTuple):
    """Where an epoch that a checkpoint interrupted goes on."""

    epoch: int
    seen: Callable[[], int]  # items, over all ranks
    shuffled: bool
    generator: torch.Tensor | None  # the state of the sampler's own, before that epoch


@dataclass
class Source:
    """What a loader draws its items from, as one device would."""

    sampler: Any
    batches: Any = None  # the plain batch sampler around it, or None if its items are batches

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Source":
        """Take the samplers of a map-style loader, which we may have replaced before."""
        batches: Any = loader.batch_sampler
        drawn = loader.sampler if batches is None else batches
        if isinstance(drawn, RankBatches):
            return drawn.source
        is_plain = type(batches).__name__ == "BatchSampler"
        if is_plain and type(batches).__module__ in _PLAIN_BATCHES:
            return cls(batches.sampler, batches)
        return cls(drawn)

    def is_divided(self) -> bool:
        """Whether the user's sampler says that it gives one rank's share."""
        samplers = self.sampler, getattr(self.sampler, "sampler", None)
        return any(hasattr(sampler, "num_replicas") for sampler in samplers)

    def is_torchs_share(self, ranks: int) -> bool:
        """Whether it is torch's own sampler for these ranks, whose padding we can leave out."""
        return type(self.sampler) is DistributedSampler and self.sampler.num_replicas == ranks


class RankBatches:
    """A sampler that yields this rank's part of each global batch.

    The last global batch may have nothing for this rank. In evaluation, the rank then keeps back a
    sample of the batch before, so that all ranks have as many batches. Where training may follow,
    it repeats an item, which counts as a batch of no samples.
    """

    def __init__(self, source: Source, context: LoaderContext) -> None:
        self.source, self._context = source, context
        self._ranks, self._rank = context.ranks.size, context.ranks.rank
        self.sampler: Any = source.sampler
        if _has_no_order_of_its_own(self.sampler):
            shuffle = type(self.sampler) is RandomSampler
            self.sampler = DistributedSampler(
                self.sampler.data_source, self._ranks, self._rank, shuffle, context.seeds().order
            )
        self._has_torchs_order = type(self.sampler) is DistributedSampler
        self.resumed: Resumed | None = None
        self.generator_before_epoch: torch.Tensor | None = None
        self.next_epoch = 0  # where the front end does not count them
        self._seed: int | None = None
        # The newest iterator notes here how many samples each batch has.
        self.sample_counts: deque[int | None] | None = None

    @property
    def batch_size(self) -> int | None:
        """The samples of one rank's batch, or None if the items are batches."""
        return self.source.batches and self.source.batches.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.source.batches.batch_size = size

    @property
    def drop_last(self) -> bool:
        """Whether a global batch that is not full is left out."""
        is_batched = self.source.batches is not None or not self._has_torchs_order
        owner = self.source.sampler if self.source.batches is None else self.source.batches
        return is_batched and bool(getattr(owner, "drop_last", False))

    @property
    def seed(self) -> int:
        """What the order follows from, with the epoch."""
        if self._has_torchs_order:
            return int(self.sampler.seed)
        return self._context.seeds().order if self._seed is None else self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed
        if self._has_torchs_order:
            self.sampler.seed = seed

    @property
    def generator(self) -> torch.Generator | None:
        """The generator of the user's sampler, if it has one."""
        generator = getattr(self.sampler, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    @property
    def is_sized(self) -> bool:
        """Whether the number of items is known."""
        return isinstance(self.sampler, Sized)

    @property
    def may_be_uneven(self) -> bool:
        """Whether the last global batch may have nothing for some ranks."""
        return not self.is_sized or 0 < self.item_count % self.items_per_step < self._ranks

    @property
    def item_count(self) -> int:
        """The items of an epoch, over all ranks."""
        if not self._has_torchs_order:
            return len(self.sampler)
        count = len(self.sampler.dataset)
        return count - count % self._ranks if self.sampler.drop_last else count

    @property
    def items_per_step(self) -> int:
        """The items of a full global batch."""
        return (self.batch_size or 1) * self._ranks

    @property
    def is_on_every_rank(self) -> bool:
        """Whether all ranks evaluate all of it, since some would otherwise have no batch."""
        is_evaluated = self._context.purpose is Purpose.EVALUATE and not self.drop_last
        return is_evaluated and self.is_sized and self.item_count < self._ranks

    def global_batch_of(self, index: int) -> int:
        """Return which global batch has the samples of this rank's batch with this index."""
        kept_from = self._batch_to_keep_a_sample_from()
        return index if kept_from is None else min(index, kept_from)

    def _batch_to_keep_a_sample_from(self) -> int | None:
        if not (self._context.is_evaluating() and self.is_sized):
            return None
        full, rest = divmod(self.item_count, self.items_per_step)
        can_spare = full > 0 and (self.batch_size or 1) > 1 and not self.drop_last
        is_reached = self._context.batch_limit > full
        return full - 1 if 0 < rest <= self._rank and can_spare and is_reached else None

    def count_from(self, seen: int) -> int:
        """Return the number of global batches that follow so many items."""
        steps = max(self.item_count - seen, 0) / self.items_per_step
        window = self._context.window
        return math.floor(steps / window) * window if self.drop_last else math.ceil(steps)

    def index_at(self, seen: int) -> int:
        """Return the index of the batch that follows so many items. It is the first of a window."""
        left, window = self.count_from(seen), self._context.window
        if left and window > 1:
            return seen // (self.items_per_step * window) * window
        return len(self) - left

    def __len__(self) -> int:
        if self.is_on_every_rank:
            return math.ceil(self.item_count / self._items_at_once())
        return self.count_from(0)

    def _items_at_once(self) -> int:
        return 1 if self.is_on_every_rank and self.batch_size is None else self.items_per_step

    def __iter__(self) -> Iterator[Any]:
        self.sample_counts = deque()
        return _Epoch(self, self.sample_counts)

    def take_epoch(self, saved: int | None = None) -> int:
        """Return the epoch of a pass that starts now, or that a stateful loader takes up."""
        if (epoch := self._context.epoch()) is not None:
            return self.sampler.epoch if self._has_torchs_order else epoch
        epoch = self.next_epoch if saved is None else saved
        self.next_epoch = epoch + 1
        return epoch

    def is_shuffled(self, epoch: int) -> bool:
        """Whether we shuffle this epoch's items by the seed."""
        is_users = self.sampler is self.source.sampler and self._has_torchs_order
        if self.resumed is not None and self.resumed.epoch == epoch and not is_users:
            return self.resumed.shuffled
        return self._has_torchs_order and bool(self.sampler.shuffle)

    def deal(
        self, epoch: int, seen: int, generator: torch.Tensor | None
    ) -> Iterator[tuple[Any, int | None, int]]:
        """Yield this rank's batches, each with its number of samples and the items seen by then."""
        if self.generator is not None:
            if generator is not None:
                self.generator.set_state(generator)
            self.generator_before_epoch = self.generator.get_state()
        needs_repeat = self._context.purpose is not Purpose.EVALUATE
        batches = self._global_batches(epoch, seen)
        if self.drop_last:
            full = (items for items in batches if len(items) == self.items_per_step)
            batches = in_whole_windows(full, self._context.window)
        for items in batches:
            index = seen // self.items_per_step
            seen += len(items)
            own = items if self.is_on_every_rank else items[self._rank :: self._ranks]
            if index == self._batch_to_keep_a_sample_from():
                needs_repeat = False
                yield own[:-1], len(own) - 1, seen
                yield own[-1:], 1, seen
            elif own and self.batch_size is not None:
                yield own, len(own), seen
            elif own:
                yield own[0], len(own[0]) if isinstance(own[0], list) else None, seen
            elif needs_repeat:
                repeated = items[self._rank % len(items)]
                yield repeated if self.batch_size is None else [repeated], 0, seen

    def _global_batches(self, epoch: int, seen: int) -> Iterator[list[Any]]:
        size = self._items_at_once()
        if self._has_torchs_order:
            alone = copy.copy(self.sampler)
            alone.num_replicas, alone.rank, alone.epoch = 1, 0, epoch
            alone.shuffle = self.is_shuffled(epoch)
            alone.num_samples = alone.total_size = self.item_count
            return _chunks(islice(alone, seen, None), size)
        set_epoch(self.sampler, epoch)
        items = self._in_one_order(self._drawn_alike(epoch))
        if self.is_shuffled(epoch):
            # Lightning put its own sampler in place of these, and shuffled the items of others.
            is_replaced = isinstance(self.sampler, RandomSampler)
            drawn = list(range(len(self.sampler.data_source)) if is_replaced else items)
            shuffling = torch.Generator().manual_seed(self.seed + epoch)
            items = (drawn[i] for i in torch.randperm(len(drawn), generator=shuffling).tolist())
        return _chunks(islice(items, seen, None), size)

    def _drawn_alike(self, epoch: int) -> Iterator[Any]:
        """The user's sampler may draw from the global generators, which differ between ranks."""
        stream = PrivateStream(zlib.crc32(f"{self.seed} {epoch}".encode()))
        with stream.drawing():
            items = iter(self.sampler)
        while True:
            with stream.drawing():
                chunk = list(islice(items, self.items_per_step))
            if not chunk:
                return
            yield from chunk

    def _in_one_order(self, items: Iterator[Any]) -> Iterator[Any]:
        """A sampler with a generator of its own may give each rank another order."""
        first = list(islice(items, self.items_per_step))
        starts = self._context.exchange("the start of a sampler", repr(first))
        if starts is None or len(set(starts)) == 1:
            return chain(first, items)
        if not self.is_sized:
            raise _drawn_apart(self.sampler)
        orders = self._context.exchange("the order of a sampler", [*first, *items])
        assert orders is not None
        drawn = [{repr(i) for item in order for i in _as_list(item)} for order in orders[:2]]
        are_shares = 2 * len(drawn[0] & drawn[1]) < len(drawn[0])
        if are_shares and not hasattr(self.sampler, "replacement"):  # which draws a random subset
            raise _drawn_apart(self.sampler)
        return iter(orders[0])


class _Epoch(Iterator[Any]):
    """One pass of a `RankBatches`. torchdata's stateful loader saves and restores it."""

    def __init__(self, batches: RankBatches, sample_counts: deque[int | None]) -> None:
        self._batches, self._sample_counts = batches, sample_counts
        self._state: dict[str, Any] | None = None
        self._dealt: Iterator[tuple[Any, int | None, int]] | None = None

    def _start(self, saved: dict[str, Any]) -> dict[str, Any]:
        epoch, resumed = self._batches.take_epoch(saved.get("epoch")), self._batches.resumed
        saved = saved if saved.get("epoch", epoch) == epoch else {}  # That one was at its end.
        if resumed is not None and resumed.epoch == epoch and not saved:
            saved = {"seen": resumed.seen(), "generator": resumed.generator}
        self._state = {"seen": 0, "generator": None} | saved | {"epoch": epoch}
        return self._state

    def __next__(self) -> Any:
        state = self._state or self._start({})
        is_first = self._dealt is None
        self._dealt = self._dealt or self._batches.deal(**state)
        batch, samples, state["seen"] = next(self._dealt)
        if is_first:
            state["generator"] = self._batches.generator_before_epoch
        self._sample_counts.append(samples)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state or self._start({}))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "samples_yielded" in state:  # by one rank, in a checkpoint of release 0.4.0
            ranks = self._batches.items_per_step // (self._batches.batch_size or 1)
            state = {"seen": state["samples_yielded"] * ranks}
        self._start(state)


def set_epoch(sampler: Any, epoch: int) -> None:
    """Tell a sampler the epoch, and the one that it takes its items from."""
    for each in (sampler, getattr(sampler, "sampler", None)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def _has_no_order_of_its_own(sampler: Any) -> bool:
    """Whether it is what `DataLoader` makes for `shuffle=False`, or for a bare `shuffle=True`."""
    if type(sampler) is not RandomSampler:
        return type(sampler) is SequentialSampler
    takes_each_once = not sampler.replacement and len(sampler) == len(sampler.data_source)
    return takes_each_once and sampler.generator is None


def _chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(islice(items, size)):
        yield chunk


def in_whole_windows(batches: Iterator[T], size: int) -> Iterator[T]:
    """Yield the batches, but for those of a last accumulation window that is not full."""
    for window in _chunks(batches, size):
        if len(window) == size:
            yield from window


def _as_list(item: Any) -> list[Any]:
    return item if isinstance(item, list) else [item]


def _drawn_apart(sampler: object) -> ValueError:
    return ValueError(
        f"{type(sampler).__name__} gives each rank other samples, and would be divided among the "
        "ranks once more. If it divides them itself, set use_distributed_sampler=False. If not, "
        "seed it alike on all ranks."
    )


def batch_size_of(loader: object) -> int | None:
    """Return the loader's batch size, or None if it has none that we can see."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


class BatchesInTurn:
    """The batches that one device has, dealt out in turn, so that they can be put in order."""

    def __init__(self, batches: Any, ranks: int, rank: int) -> None:
        self._batches, self._ranks, self._rank = batches, ranks, rank
        # A rank with no batch repeats the first, since Lightning allows it no empty loader.
        self.is_spare = 0 < len(batches) <= rank

    def __iter__(self) -> Iterator[Any]:
        if self.is_spare:
            return islice(self._batches, 1)
        return islice(self._batches, self._rank, None, self._ranks)

    def __len__(self) -> int:
        if self.is_spare:
            return 1
        return len(range(self._rank, len(self._batches), self._ranks))
