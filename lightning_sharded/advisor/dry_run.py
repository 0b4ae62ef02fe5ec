"""A traced step under the real scheduler, with units that only count their bytes and their time."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.advisor.absent_ranks import AbsentMesh, absent_axis
from lightning_sharded.advisor.clock import Clock, Time
from lightning_sharded.advisor.hardware import Hardware
from lightning_sharded.advisor.state import State
from lightning_sharded.advisor.trace import Event, Kind
from lightning_sharded.advisor.traffic import bytes_sent
from lightning_sharded.advisor.work import Work
from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.lockstep.protocol import Lockstep, Request
from lightning_sharded.sharding.gradients.backward import Backward, ForwardCall
from lightning_sharded.sharding.gradients.postponed import those_that_fit
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.scheduler import GatherScheduler
from lightning_sharded.sharding.units.engine import Engine
from lightning_sharded.sharding.units.unit import Unit

# What the host does for a unit, counted as so many of torch's operations.
OPERATIONS_OF_GATHER, OPERATIONS_OF_REDUCTION = 40, 80
# How often an optimizer reads or writes a shard's bytes: in any case, and for each of its moments.
PASSES_OF_UPDATE, PASSES_OF_MOMENT = 3, 8


class Memory(NamedTuple):
    """The bytes on the device at one moment."""

    state: int  # shards, their gradients, the optimizer's state and buffers
    working: int  # gathered weights, gradients on their way, and the optimizer's scratch
    activations: int

    @property
    def total(self) -> int:
        """All of them."""
        return self.state + self.working + self.activations


@dataclass(frozen=True)
class Conditions:
    """What else decides a step's memory, traffic and time."""

    hardware: Hardware
    resident_bytes: int | Literal["auto"]
    accumulation: int = 1  # batches in one optimizer step
    offloads: bool = False  # The state is on the host.
    steps_all_at_once: bool = False  # as torch's optimizers do on a GPU, unless they are fused


class Outcome(NamedTuple):
    """Of one optimizer step, after the optimizer has made its state."""

    peak: Memory
    sent: dict[Role, float]  # the bytes, by the role of the group that they go to
    time: Time


class _Ledger:
    """The bytes that are on the device, and those that have been gathered and reduced."""

    def __init__(self, state: State, conditions: Conditions) -> None:
        self.clock = Clock(conditions.hardware, state.layout)
        self.reduction_ends = 0.0
        self.reduced_share = 1.0  # The other gradients wait for the last batch.
        self.peak = Memory(0, 0, 0)
        self.activations = self.working = self.gathered = self.reduced = 0
        self.shards = state.layout.size(Role.WEIGHT_SHARDS)
        self.gradients = self.all_gradients = state.gradients
        self.reduction = 0  # the buffer of the latest, which stays until the next has its own
        self._fixed, self._buffers = state.parameters + state.optimizer, state.buffers
        self._offloads = conditions.offloads

    def send(self, whole_bytes: float) -> float:
        """Start a gather or a reduction, and return when it ends."""
        return self.clock.start(Role.WEIGHT_SHARDS, whole_bytes * (1 - 1 / self.shards))

    def note(self) -> None:
        shards = self._fixed + min(self.gradients, self.all_gradients)
        state = self._buffers + (0 if self._offloads else shards)
        if state + self.working + self.reduction + self.activations > self.peak.total:
            self.peak = Memory(state, self.working + self.reduction, self.activations)


class _CountingUnit(Unit):
    def __init__(self, *arguments: Any, ledger: _Ledger) -> None:
        super().__init__(*arguments)
        self.shards, self.unsharded_params, self._ledger = [], [], ledger
        self.gradient_bytes = self.wide_gradient_bytes = 0  # of those that await their reduction
        self._arrives = 0.0

    @override
    def _communicating(self, action: str) -> Any:
        return contextlib.nullcontext()

    @override
    def _start_gather(self) -> None:
        self._ledger.working += self.gathered_bytes
        self._ledger.gathered += self.gathered_bytes
        self._arrives = self._ledger.send(self.gathered_bytes)

    @override
    def _finish_gather(self) -> None:
        """The weights arrive in one buffer, and are copied out of it."""
        self._ledger.clock.wait_until(self._arrives)
        self._ledger.clock.compute(Work(OPERATIONS_OF_GATHER, moved_bytes=2 * self.gathered_bytes))
        self._ledger.working += self.gathered_bytes
        self._ledger.note()
        self._ledger.working -= self.gathered_bytes

    @override
    def _release(self) -> None:
        self._ledger.working -= self.gathered_bytes

    @override
    def gradient_mask(self) -> list[bool]:
        return [self.gradient_bytes > 0]

    @override
    def reduce_gradients(self, mask: Sequence[bool]) -> None:
        self._reduce({})

    @override
    def _reduce(self, gradients: dict[int, Tensor]) -> None:
        ledger, wide = self._ledger, self.wide_gradient_bytes
        if ledger.reduced_share:  # Only one reduction is under way at a time.
            ledger.clock.wait_until(ledger.reduction_ends)
        ledger.clock.compute(Work(OPERATIONS_OF_REDUCTION, moved_bytes=self.gradient_bytes + wide))
        if ledger.reduced_share:
            ledger.reduction_ends = ledger.send(ledger.reduced_share * wide)
        ledger.reduction = wide
        ledger.note()
        ledger.working -= self.gradient_bytes
        ledger.gradients += wide // ledger.shards
        ledger.reduced += wide
        self.gradient_bytes = self.wide_gradient_bytes = 0

    @override
    def gather_buffer(self, position: int) -> Tensor:
        return torch.empty(self.gathered_bytes, dtype=torch.uint8, device="meta")


class _CountingEngine(Engine):
    def __init__(self, mesh: AbsentMesh, ledger: _Ledger) -> None:
        super().__init__(mesh, EngineOptions())
        self._ledger = ledger

    @override
    def _make_unit(
        self, name: str, parts: Sequence[Tensor], rows_over: Role, sent_as: torch.dtype | None
    ) -> Unit:
        arguments = len(self.units), name, parts, self.mesh, rows_over, sent_as
        return _CountingUnit(*arguments, ledger=self._ledger)


def dry_run(state: State, events: Sequence[Event], conditions: Conditions) -> Outcome:
    """Return what the first rank holds and sends, and its time, if each batch has these events."""
    return _DryRun(state, conditions).optimizer_step(events)


def each_layer_once(state: State) -> list[Event]:
    """Return the events of a batch with no activations, for a model that has not been traced."""
    gradients = defaultdict(list)
    for name, share in state.shares.items():
        if share.trains:
            gradients[share.unit].append((Kind.GRADIENT, name))
    moments = [*((Kind.FORWARD, path) for path in state.callers), (Kind.LOSS, "")]
    for path, caller in reversed(state.callers.items()):
        moments.append((Kind.BACKWARD, path))
        moments += [moment for unit in caller.units for moment in gradients.pop(unit, ())]
    moments.append((Kind.END, ""))
    return [Event(kind, name, 0, 0, (0, 0), (0, 0), Work()) for kind, name in moments]


class _DryRun:
    def __init__(self, state: State, conditions: Conditions) -> None:
        self._state, self._conditions = state, conditions
        self._ledger = _Ledger(state, conditions)
        engine = _CountingEngine(AbsentMesh(state.layout), self._ledger)
        for nbytes in state.units:
            weights = torch.empty(nbytes, dtype=torch.uint8, device="meta")
            engine.add_unit("", [weights], Role.WEIGHT_SHARDS, None)
        self._units = cast(list[_CountingUnit], engine.units)
        self._scheduler = GatherScheduler(engine, Lockstep(absent_axis(1)))
        self._scheduler.set_budget(conditions.resident_bytes)
        self._backward = Backward(self._scheduler, lambda: None, lambda: None)

    @torch.no_grad()
    def optimizer_step(self, events: Sequence[Event]) -> Outcome:
        """One batch teaches the scheduler the order. The last stands for a window's later ones."""
        ledger, later_batches = self._ledger, self._conditions.accumulation - 1
        self._batch(events)
        self._scheduler.drain()
        ledger.gathered = ledger.reduced = 0
        if not later_batches:
            ledger.peak, ledger.gradients = Memory(0, 0, 0), ledger.all_gradients
        times = [self._batch(events)]
        weights = ledger.gathered + ledger.reduced
        if later_batches:
            kept, reduced = self._kept_gradients(), ledger.reduced
            ledger.peak, ledger.gradients = Memory(0, 0, 0), ledger.all_gradients
            ledger.gathered, ledger.reduced_share = 0, max(reduced - kept, 0) / max(reduced, 1)
            ledger.working += kept
            times += later_batches * [self._batch(events)]
            weights += later_batches * (ledger.gathered + max(reduced - kept, 0))
        sent = bytes_sent(self._state, weights, events, later_batches + 1)
        for role in (Role.WEIGHT_REPLICAS, Role.GRADIENT_AVERAGE):  # These follow the last batch.
            ledger.clock.exchange(role, sent[role])
        self._update_weights()
        times.append(ledger.clock.lap())
        return Outcome(ledger.peak, sent, Time(*map(sum, zip(*times, strict=True))))

    def _kept_gradients(self) -> int:
        """The bytes that stay unreduced until the last batch."""
        shares = self._state.shares.items()
        sizes = {name: share.wide_gradient for name, share in shares if share.gathered}
        return sum(
            map(sizes.__getitem__, those_that_fit(sizes, self._scheduler.room_for_gradients))
        )

    def _batch(self, events: Sequence[Event]) -> Time:
        ledger, remaining = self._ledger, iter(events)
        self._scheduler.begin_step("fit", 0)
        calls: dict[str, list[ForwardCall]] = defaultdict(list)
        running: dict[str, ForwardCall] = {}
        for event in remaining:
            self._reach(event)
            for path in [path for path in running if not event.name.startswith(f"{path}.")]:
                self._end_call(running.pop(path))
            if event.kind is Kind.LOSS:
                break
            if event.kind is Kind.FORWARD and self._state.callers[event.name].units:
                running[event.name] = self._begin_call(event.name)
                calls[event.name].append(running[event.name])
        if self._conditions.accumulation == 1:
            ledger.gradients = 0  # Lightning clears the last step's only after the forward pass.
        with self._backward.run():
            for event in remaining:
                self._reach(event)
                if event.kind is Kind.GRADIENT:
                    self._add_gradient(event.name)
                elif event.kind is Kind.BACKWARD and calls[event.name]:
                    self._backward.enter(calls[event.name].pop())
        self._scheduler.end_step()
        ledger.reduction = ledger.reduction_ends = 0
        return ledger.clock.lap()

    def _reach(self, event: Event) -> None:
        clock = self._ledger.clock
        clock.compute(event.work)
        clock.exchange(Role.TENSOR_PARALLEL, event.sent[0], event.collectives[0])
        clock.exchange(Role.SAME_BATCH, event.sent[1], event.collectives[1])
        self._ledger.activations = event.peak
        self._ledger.note()
        self._ledger.activations = event.live

    def _begin_call(self, path: str) -> ForwardCall:
        caller = self._state.callers[path]
        units: list[Unit] = [self._units[index] for index in caller.units]
        call = self._backward.begin_forward(units, caller.backward_needs_weights)
        for unit in units:
            unit.begin_call()
        for unit in units:
            self._scheduler.fetch(unit, Request.GATHER)
        return call

    def _end_call(self, call: ForwardCall) -> None:
        for unit in call.units:
            unit.end_call()
        self._backward.end_forward(call)

    def _add_gradient(self, name: str) -> None:
        share = self._state.shares[name]
        if share.unit is None:
            self._ledger.gradients += share.held
            return
        self._ledger.working += share.gathered
        self._units[share.unit].gradient_bytes += share.gathered
        self._units[share.unit].wide_gradient_bytes += share.wide_gradient

    def _update_weights(self) -> None:
        """Adam's denominator is a copy of all shards at once, or two of one shard at a time."""
        ledger, conditions = self._ledger, self._conditions
        sizes = [share.held for share in self._state.shares.values() if share.moments]
        scratch = sum(sizes) if conditions.steps_all_at_once else 2 * max(sizes, default=0)
        ledger.gradients, ledger.activations = ledger.all_gradients, 0
        ledger.working = 0 if conditions.offloads else scratch
        moved = PASSES_OF_UPDATE * self._state.gradients + PASSES_OF_MOMENT * self._state.optimizer
        operations = 0 if conditions.steps_all_at_once else PASSES_OF_MOMENT * len(sizes)
        ledger.clock.compute(Work(operations, moved_bytes=moved))
        ledger.note()
