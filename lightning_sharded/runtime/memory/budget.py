"""Dividing `memory_limit` among activations and resident weights."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.comm.agreement import extremes_of_each
from lightning_sharded.comm.memory import allocated_memory, free_memory
from lightning_sharded.modules.forwards import tensors_in
from lightning_sharded.optim.state import state_tensors
from lightning_sharded.runtime.memory.meter import Meter
from lightning_sharded.runtime.memory.saved import BlockCall
from lightning_sharded.runtime.memory.upstream import switch_outermost_mode
from lightning_sharded.runtime.options.quantities import bytes_rounded_up
from lightning_sharded.sharding.headroom import MOST_SIZES, Size, covers
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of

USABLE_SHARE = 0.9  # of the device, with no `memory_limit`. The allocator leaves gaps.
# A batch that is larger than all measured ones is measured too, since code may take another way for
# it. One that is only a little larger is not, if it fits with a multiple of the measured bytes.
MOST_GROWTH, FACTOR_FOR_GROWTH = 1.25, 3
MARGIN = 1.03  # on measured bytes, for the workspaces of kernels

budget_of_step: ContextVar["MemoryBudget | None"] = ContextVar("budget_of_step", default=None)


@dataclass(eq=False)
class _Measurement:
    """What a batch needed with all blocks recomputed, beyond the model's state."""

    sizes: dict[type, int]  # the elements that a block of each class was given
    block_bytes: int  # the most that a block saved
    saved_bytes: int  # by all blocks
    after_blocks: int  # the peak from the last block's forward until backward reaches it
    among_blocks: int  # the peak while the activations of earlier blocks could be kept
    peak: int
    remaining: int  # what outlived the backward pass, such as the gradients

    def ratio(self, sizes: dict[type, int]) -> float:
        """Return how many times as large a batch with these sizes is."""
        return max(
            n / self.sizes[kind] if kind in self.sizes else math.inf for kind, n in sizes.items()
        )

    def replaces(self, other: "_Measurement") -> bool:
        """Whether the other is of a slightly smaller batch, and needed no more."""
        return 1 / MOST_GROWTH <= self.ratio(other.sizes) <= 1 and other.peak <= self.peak


@dataclass
class _Batch:
    """The forward calls that wait for one backward pass."""

    state: int  # the bytes of weights, optimizer state, and whatever else was there before
    gradients: int
    calls: list[weakref.ref[BlockCall]] = field(default_factory=list)
    elements: Counter[nn.Module] = field(default_factory=Counter)
    sizes: dict[type, int] = field(default_factory=dict)
    block_bytes: int = 0
    saved_bytes: int = 0
    is_over: bool = False
    meter: Meter | None = None
    end_of_blocks: int = 0  # a moment of the meter's, as are the next two
    start_of_backward: int = 0
    recomputations: list[int] = field(default_factory=list)

    def waiting(self) -> list[BlockCall]:
        """Return the calls whose backward is still to come."""
        return [call for each in self.calls if (call := each()) and call.awaits_backward]


class MemoryBudget:
    """Decides which activations one rank keeps. The package's docstring says how.

    Args:
        limit: The user's `memory_limit`, or None for what the device has.
    """

    def __init__(
        self, manager: ParameterManager, optimizers: Collection[Optimizer], limit: int | None
    ) -> None:
        self._manager, self._optimizers, self._given = manager, optimizers, limit
        self._device = device = manager.mesh.device
        has = free_memory(device, manager.mesh.layout.world_size) + allocated_memory(device)
        self._limit = int(USABLE_SHARE * has) if limit is None else limit
        self._positions = {module: i for i, module in enumerate(manager.model.modules())}
        self._measurements: list[_Measurement] = []
        self._has_exact_recipes: dict[nn.Module, bool] = {}
        self._batch: _Batch | None = None
        self._to_measure: set[_Measurement] = set()  # too large to stand for small batches
        self._demands: dict[Size, int] = {}  # by batch: what it needs if it keeps everything
        self._asked: list[Size] = []
        self._has_updated = False
        self._state: tuple[int, int] | None = None
        self._other_bytes = 0  # on the device, and neither the model's nor the optimizer's

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surround forward calls. A block that is called elsewhere is always recomputed."""
        if self._batch is not None and self._batch.meter is not None and not self._waiting():
            self.end_batch()  # Its graph was dropped with no backward pass.
        token = budget_of_step.set(self)
        try:
            yield
        finally:
            budget_of_step.reset(token)

    # The forward pass.

    def begin_call(self, block: nn.Module, inputs: Any) -> BlockCall | None:
        """Make room for a block's activations, and return what will keep them."""
        if block not in self._positions or not _may_save(block, inputs):
            return None
        if self._batch is None or self._batch.is_over or not self._batch.waiting():
            self.end_batch()
            self._batch = self._new_batch()
        batch, kind = self._batch, type(block)
        batch.elements[block] += max((t.numel() for t in tensors_in(inputs, False)), default=0)
        batch.sizes[kind] = max(batch.sizes.get(kind, 1), batch.elements[block])
        call = BlockCall(self._positions[block], inputs, self._note_recomputation)
        if batch.meter is None and self._needs_measuring(batch):
            batch.meter = Meter(self._device)
            for storage in (s for each in (*batch.waiting(), call) for s in each.inputs):
                batch.meter.add(storage)
            switch_outermost_mode(batch.meter, True)
        self._make_room(batch, is_before_block=True)
        batch.calls.append(weakref.ref(call))
        return call

    def end_call(self, block: nn.Module, call: BlockCall) -> None:
        """Make room for what follows the block, which may be the loss."""
        if (batch := self._batch) is None:
            return
        batch.block_bytes = max(batch.block_bytes, call.saved_bytes)
        batch.saved_bytes += call.saved_bytes
        exact = self._has_exact_recipes
        if call.has_recipes and (batch.meter is not None or block not in exact):
            exact[block] = exact.get(block, True) and call.are_recipes_exact()
        call.has_recipes &= exact.get(block, False)
        self._make_room(batch, is_before_block=False)
        if batch.meter is not None:
            batch.end_of_blocks, batch.recomputations = batch.meter.now, []

    def _make_room(self, batch: _Batch, is_before_block: bool) -> None:
        calls = sorted(batch.waiting(), key=lambda call: call.position)
        room = -1.0
        if batch.meter is None and (known := self._closest(batch)) is not None:
            needed = known.among_blocks if is_before_block else known.after_blocks
            room = self._limit - self._manager.resident_bytes() - self._need(batch, known, needed)
            if known.ratio(batch.sizes) < 0.5 and sum(call.kept_bytes for call in calls) > room:
                self._to_measure.add(known)
        kept = sum(call.kept_bytes for call in calls)
        for drop in (BlockCall.drop_elementwise, BlockCall.drop):
            for call in calls:
                if kept <= max(room, 0) and batch.meter is None:
                    return
                kept -= call.kept_bytes
                drop(call)
                kept += call.kept_bytes

    def _need(self, batch: _Batch, known: _Measurement, measured: int) -> int:
        """The batch's bytes with nothing kept, at a moment when the `known` one had `measured`."""
        growth = FACTOR_FOR_GROWTH if known.ratio(batch.sizes) > 1 else 1
        # A batch of the same size may have longer rows, or less padding.
        larger_block = 2 * max(batch.block_bytes - growth * known.block_bytes, 0)
        passing = MARGIN * growth * measured + larger_block + self._manager.working_bytes()
        return int(batch.state + max(batch.gradients, known.remaining) + passing)

    def _closest(self, batch: _Batch) -> _Measurement | None:
        near = [each for each in self._measurements if each.ratio(batch.sizes) <= MOST_GROWTH]
        covering = [each for each in near if each.ratio(batch.sizes) <= 1]
        return min(
            covering or near, key=lambda each: abs(each.ratio(batch.sizes) - 1), default=None
        )

    def _needs_measuring(self, batch: _Batch) -> bool:
        if (known := self._closest(batch)) is None:
            return True
        ratio = known.ratio(batch.sizes)
        if ratio < 0.5 and known in self._to_measure and len(batch.elements) == 1:
            self._to_measure.remove(known)
            return True
        return ratio > 1 and self._need(batch, known, known.peak + known.saved_bytes) > self._limit

    def _new_batch(self) -> _Batch:
        state, gradients = self._state_bytes()
        if allocated := allocated_memory(self._device):
            present = self._bytes_of(p.grad for p in self._manager.model.parameters())
            self._other_bytes = max(allocated - state - present - self._manager.gathered_bytes(), 0)
        # A later backward pass may reach these, or the user's code has only kept their graph.
        earlier = [call for call in self._waiting() if not call.is_dropped]
        for call in earlier:
            call.count_again()
        return _Batch(state + self._other_bytes, gradients, list(map(weakref.ref, earlier)))

    def _waiting(self) -> list[BlockCall]:
        return self._batch.waiting() if self._batch else []

    def _state_bytes(self) -> tuple[int, int]:
        """Those of weights and optimizers, and of all gradients. They change only at an update."""
        if self._state is None:
            model = self._manager.model
            states = [each for optimizer in self._optimizers for each in state_tensors(optimizer)]
            parameters = list(model.parameters())
            self._state = (
                self._bytes_of([*parameters, *model.buffers(), *states]),
                self._bytes_of(parameter for parameter in parameters if parameter.requires_grad),
            )
        return self._state

    def _bytes_of(self, values: Iterable[object]) -> int:
        kind = self._device.type
        with as_plain_tensors():
            own = (local_of(value) for value in values if isinstance(value, Tensor))
            return sum(t.numel() * t.element_size() for t in own if t.device.type == kind)

    # The backward pass.

    def before_backward(self) -> None:
        """Drop the blocks that any rank has dropped. All ranks must call it, after a barrier.

        Raises:
            ValueError: On all ranks, if one cannot meet the user's limit.
        """
        if self._batch is not None and self._batch.meter is not None:
            self._batch.start_of_backward = self._batch.meter.now
        calls = self._waiting()
        last = max((call.position for call in calls if call.is_dropped), default=-1)
        own = last, self._least()
        (_, last), (_, least) = extremes_of_each(own, self._manager.mesh.world.control)
        if self._given is not None and least > self._given:
            raise ValueError(
                f"memory_limit={self._given} cannot be met: with every block recomputed, a rank "
                f'needs memory_limit="{bytes_rounded_up(least * 1.01)}" for these batches. Allow '
                "that much, or use smaller batches or more ranks."
            )
        for call in calls:
            if call.position <= last:
                call.drop()

    def _least(self) -> int:
        """The least limit that all batches so far meet, once the optimizer's state is known."""
        if (batch := self._batch) is None or not self._has_updated or not self._measurements:
            return 0
        manager, largest = self._manager, max(self._measurements, key=lambda each: each.peak)
        passing = MARGIN * largest.peak + manager.working_bytes() + manager.resident_bytes(True)
        update = batch.gradients  # Adam's step makes one more tensor for each weight.
        return int(batch.state + max(batch.gradients, largest.remaining) + max(passing, update))

    def _note_recomputation(self) -> None:
        if self._batch is not None and self._batch.meter is not None:
            self._batch.recomputations.append(self._batch.meter.now)

    def after_backward(self) -> None:
        """Note that a backward pass is over. Another may follow, through the same calls."""
        if self._batch is not None:
            self._finish_measuring(self._batch)
            self._note_demand(self._batch)

    def end_batch(self, has_failed: bool = False) -> None:
        """Note that the training step is over. It starts no collective."""
        if self._batch is not None:
            self._batch.is_over = True
            if has_failed:
                self._batch.recomputations = []
            self._finish_measuring(self._batch)

    def _finish_measuring(self, batch: _Batch) -> None:
        meter, batch.meter = batch.meter, None
        if meter is None:
            return
        switch_outermost_mode(meter, False)
        levels, remaining = meter.finish(batch.start_of_backward)
        if batch.recomputations:
            first, last = batch.recomputations[0], batch.recomputations[-1]
            after = max(levels[batch.end_of_blocks : first + 1])
            peaks = after, max(levels[: last + 1]), max(levels)
            saved = batch.block_bytes, batch.saved_bytes
            found = _Measurement(dict(batch.sizes), *saved, *peaks, remaining)
            others = (each for each in self._measurements if not found.replaces(each))
            self._measurements = [*others, found]

    # Resident weights.

    def note_update(self) -> None:
        """Note that an optimizer steps, after which its state is there to be counted."""
        self._has_updated, self._state = True, None

    def _note_demand(self, batch: _Batch) -> None:
        asked, self._asked = self._asked, []
        if (known := self._closest(batch)) is None:
            return
        demand = self._need(batch, known, known.peak) - batch.state + batch.saved_bytes
        for size in asked:
            self._demands[size] = max(self._demands.pop(size, 0), demand)
        while len(self._demands) > MOST_SIZES:  # The smallest is covered by others, if any is.
            del self._demands[min(self._demands, key=self._demands.__getitem__)]

    def spare_for(self, size: Size) -> int:
        """Return the bytes for resident weights, which get only what activations leave."""
        if torch.is_grad_enabled():
            self._asked = [*self._asked[-MOST_SIZES:], size]
        demands = [demand for known, demand in self._demands.items() if covers(known, size)]
        if not demands or not self._has_updated:
            return 0
        return max(self.unused_bytes() - min(demands), 0)

    def unused_bytes(self) -> int:
        """Return what the weights and the optimizer's state leave of the limit."""
        return max(self._limit - self._state_bytes()[0] - self._other_bytes, 0)


def _may_save(block: nn.Module, inputs: Any) -> bool:
    with as_plain_tensors():
        return any(t.requires_grad for t in chain(tensors_in(inputs), block.parameters()))
