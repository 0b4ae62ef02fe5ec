"""Gathering units again for backward, and reducing their gradients as it leaves them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_sharded.comm.lockstep.protocol import Request
from lightning_sharded.sharding.scheduler import GatherScheduler
from lightning_sharded.sharding.units.unit import Unit
from lightning_sharded.tensors.upstream import call_when_backward_ends, current_backward


@dataclass(eq=False)
class ForwardCall:
    """One forward call of some units, with the moments at which it began and ended."""

    units: list[Unit]
    needs_weights: bool
    began: int
    ended: float = math.inf
    recomputed: bool = False


class Backward:
    """Follows a backward pass through the forward calls.

    Autograd runs the newest node first. So when it enters one call, all later ones are over.
    """

    def __init__(
        self,
        scheduler: GatherScheduler,
        on_direct_call: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._scheduler, self._on_direct_call, self._on_end = scheduler, on_direct_call, on_end
        self._clock = 0
        self._running = False
        self._open: list[ForwardCall] = []
        # Gathered for a recomputation, and kept for the backward that follows it.
        self._recomputed: list[Unit] = []
        # A second derivative uses weights that no forward call announces, so these stay gathered.
        self._pinned: list[Unit] = []
        self._builds_graph = False

    def begin_forward(self, units: list[Unit], needs_weights: bool) -> ForwardCall:
        """Note that a forward call of these units starts, and return its record."""
        self._clock += 1
        return ForwardCall(units, needs_weights, self._clock, recomputed=current_backward() != -1)

    def end_forward(self, call: ForwardCall) -> None:
        """Note that the forward call has returned."""
        self._clock += 1
        call.ended = self._clock

    def add_entries(self, call: ForwardCall, outputs: Iterable[Tensor]) -> None:
        """Have backward gather the call's units when it reaches any of these outputs."""
        enter = partial(self.enter, call)
        vars(enter)["runs_on_each_rank"] = True  # It is none of the user's hooks.
        for output in outputs:
            output.register_hook(enter)

    def keep_for_backward(self, units: list[Unit]) -> None:
        """Keep units that a recomputation has gathered, for the backward that follows it."""
        for unit in units:
            if not unit.holds:
                unit.holds += 1
                self._recomputed.append(unit)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Surround a backward pass, and reduce what is left at its end."""
        self._running = True
        yield
        self._finish()

    def notice(self) -> None:
        """Start a pass from inside autograd, if the user has called `loss.backward()` directly."""
        if not self._running:
            self._running = True
            self._on_direct_call()
            call_when_backward_ends(self._finish)

    def reset(self) -> None:
        """Let go of all units, and forget any pass in progress."""
        for unit in self._scheduler.units:
            unit.holds = 0
        self._running = self._builds_graph = False
        self._open, self._recomputed, self._pinned = [], [], []

    def enter(self, call: ForwardCall, _: Tensor | None = None) -> None:
        """Note that backward has reached the call: reduce the later ones, and gather for it."""
        self.notice()
        if call in self._open:
            return
        for later in [other for other in self._open if other.began > call.ended]:
            self._leave(later)
        self._open.append(call)
        if call.recomputed:  # Reentrant checkpointing runs a backward pass of its own.
            call_when_backward_ends(partial(self._leave, call))
        for unit in call.units:
            unit.holds += 1
            if unit in self._recomputed:
                self._recomputed.remove(unit)
                unit.holds -= 1
            if torch.is_grad_enabled():
                self._builds_graph = True
                self._pinned.append(unit)
                unit.holds += 1
            if call.needs_weights:
                self._scheduler.fetch(unit, Request.GATHER_FOR_BACKWARD)

    def _leave(self, call: ForwardCall) -> None:
        if call in self._open:
            self._open.remove(call)
            for unit in call.units:
                unit.holds -= 1
                self._scheduler.reduce(unit)

    def _finish(self) -> None:
        pinned = self._pinned if self._builds_graph else []
        self.reset()
        self._pinned = pinned
        for unit in pinned:
            unit.holds += 1
        self._scheduler.release_unneeded()
        for unit in reversed(self._scheduler.units):
            self._scheduler.reduce(unit)
        self._on_end()
