"""A rank's peak memory: a traced step, with what the engine holds at each of its moments."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_sharded.advisor.state import State
from lightning_sharded.advisor.trace import Event, Kind, Trace
from lightning_sharded.advisor.traffic import Residence
from lightning_sharded.comm.layout import Role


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
    """What else decides a step's memory."""

    residence: Residence
    accumulates: bool
    offloads: bool  # The state is on the host.
    steps_all_at_once: bool  # as torch's optimizers do on a GPU, unless they are fused


def peak_memory(state: State, trace: Trace, conditions: Conditions) -> Memory:
    """Return the memory at the fullest moment of a step, after the optimizer has made its state."""
    replay = _Replay(state, conditions)
    gathers = [state.gathers[event.name] for event in trace.events if _gathers(event, state)]
    upcoming = iter([*gathers[1:], 0])
    for event in trace.events:
        replay.note(event.peak)
        if _gathers(event, state):
            replay.reduce(event.live)
            replay.gather(state.gathers[event.name], next(upcoming), event.live)
        elif event.kind is Kind.GRADIENT:
            replay.add_gradient(event.name)
        elif event.kind is Kind.LOSS:
            replay.begin_backward()
        elif event.kind is Kind.END:
            replay.reduce(event.live)
    replay.step_optimizer()
    return replay.peak


def _gathers(event: Event, state: State) -> bool:
    return event.kind in (Kind.FORWARD, Kind.BACKWARD) and state.gathers[event.name] > 0


class _Replay:
    """Follows the engine through a step."""

    def __init__(self, state: State, conditions: Conditions) -> None:
        self.peak = Memory(0, 0, 0)
        self._state, self._conditions = state, conditions
        self._fixed, self._all_gradients = state.parameters + state.optimizer, state.gradients
        # Lightning clears the last step's gradients only after the forward pass.
        self._gradients = self._all_gradients
        residence = conditions.residence
        self._resident = round(
            residence.weights * state.all_gathered + residence.gradients * state.all_wide_gradients
        )
        self._gathered = 0
        self._unreduced = self._unreduced_wide = 0  # the current unit's gradients
        self._in_flight = 0  # those of the unit before

    def note(self, activations: int, scratch: int = 0) -> None:
        shards = self._fixed + min(self._gradients, self._all_gradients)
        state = self._state.buffers + (0 if self._conditions.offloads else shards)
        working = self._resident + self._gathered + self._unreduced + self._in_flight + scratch
        if state + working + activations > self.peak.total:
            self.peak = Memory(state, working, activations)

    def gather(self, current: int, upcoming: int, activations: int) -> None:
        """Weights arrive in one buffer and are copied out of it. The next unit's follow."""
        released = 1 - self._conditions.residence.weights
        self._gathered = round(released * current)
        self.note(activations, scratch=self._gathered)
        self._gathered = round(released * (current + upcoming))

    def begin_backward(self) -> None:
        if not self._conditions.accumulates:
            self._gradients = 0

    def add_gradient(self, name: str) -> None:
        share = self._state.shares[name]
        if share.gathered:
            self._unreduced += share.gathered
            self._unreduced_wide += share.wide_gradient
        else:
            self._gradients += share.held

    def reduce(self, activations: int) -> None:
        """A unit's gradients are copied into one buffer, which stays until the next unit's are."""
        if not self._unreduced:
            return
        self._in_flight = self._unreduced_wide
        self.note(activations)
        self._gradients += self._unreduced_wide // self._state.layout.size(Role.WEIGHT_SHARDS)
        self._unreduced = self._unreduced_wide = 0

    def step_optimizer(self) -> None:
        """Adam's denominator is a copy of all shards at once, or two of one shard at a time."""
        self._gradients = self._all_gradients
        self._resident = self._gathered = self._in_flight = 0
        sizes = [share.held for share in self._state.shares.values() if share.moments]
        scratch = sum(sizes) if self._conditions.steps_all_at_once else 2 * max(sizes, default=0)
        self.note(0, 0 if self._conditions.offloads else scratch)
