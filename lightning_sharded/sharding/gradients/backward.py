"""Gathering units again for backward, and reducing their gradients as it leaves them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_sharded.comm.lockstep.protocol import Request
from lightning_sharded.sharding.inflight.scheduler import GatherScheduler
from lightning_sharded.sharding.units.unit import Unit
from lightning_sharded.tensors.upstream import call_when_backward_ends, current_backward


@dataclass(eq=False)
class Visit:
    """One forward call of some units, with the moments at which it began and ended."""

    units: list[Unit]
    needs_weights: bool
    began: int
    ended: float = math.inf
    recomputed: bool = False


class Backward:
    """Autograd runs the newest node first. So when it enters a visit, all later ones are over."""

    def __init__(
        self,
        scheduler: GatherScheduler,
        on_direct_call: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._scheduler, self._on_direct_call, self._on_end = scheduler, on_direct_call, on_end
        self._clock = 0
        self._running = False
        self._open: list[Visit] = []
        # Gathered for a recomputation, and kept for the backward that follows it.
        self._recomputed: list[Unit] = []
        # A second derivative uses weights with no visit to announce it, so these stay gathered.
        self._pinned: list[Unit] = []
        self._builds_graph = False

    def begin_visit(self, units: list[Unit], needs_weights: bool) -> Visit:
        self._clock += 1
        return Visit(units, needs_weights, self._clock, recomputed=current_backward() != -1)

    def end_visit(self, visit: Visit) -> None:
        self._clock += 1
        visit.ended = self._clock

    def add_entries(self, visit: Visit, outputs: Iterable[Tensor]) -> None:
        for output in outputs:
            output.register_hook(partial(self._enter, visit))

    def keep_for_backward(self, units: list[Unit]) -> None:
        for unit in units:
            if not unit.holds:
                unit.holds += 1
                self._recomputed.append(unit)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        self._running = True
        yield
        self._finish()

    def notice(self) -> None:
        """Call from inside autograd: the user may have called `loss.backward()` directly."""
        if not self._running:
            self._running = True
            self._on_direct_call()
            call_when_backward_ends(self._finish)

    def reset(self) -> None:
        for unit in self._scheduler.units:
            unit.holds = 0
        self._running = self._builds_graph = False
        self._open, self._recomputed, self._pinned = [], [], []

    def _enter(self, visit: Visit, _: Tensor) -> None:
        self.notice()
        if visit in self._open:
            return
        for later in [other for other in self._open if other.began > visit.ended]:
            self._leave(later)
        self._open.append(visit)
        if visit.recomputed:  # Reentrant checkpointing runs a backward pass of its own.
            call_when_backward_ends(partial(self._leave, visit))
        for unit in visit.units:
            unit.holds += 1
            if unit in self._recomputed:
                self._recomputed.remove(unit)
                unit.holds -= 1
            if torch.is_grad_enabled():
                self._builds_graph = True
                self._pinned.append(unit)
                unit.holds += 1
            if visit.needs_weights:
                self._scheduler.fetch(unit, Request.GATHER_FOR_BACKWARD)

    def _leave(self, visit: Visit) -> None:
        if visit in self._open:
            self._open.remove(visit)
            for unit in visit.units:
                unit.holds -= 1
                self._scheduler.reduce(unit)

    def _finish(self) -> None:
        pinned = self._pinned if self._builds_graph else []
        self.reset()
        self._pinned = pinned
        for unit in pinned:
            unit.holds += 1
        self._scheduler.settle()
        for unit in reversed(self._scheduler.units):
            self._scheduler.reduce(unit)
        self._on_end()
