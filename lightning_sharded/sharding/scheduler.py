"""When units are gathered, kept, released and reduced."""

import zlib
from collections.abc import Hashable
from typing import Literal

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.comm.lockstep.protocol import Lockstep, Request
from lightning_sharded.comm.memory import free_memory
from lightning_sharded.sharding.registry import LOOPS, Registry
from lightning_sharded.sharding.units.engine import Engine
from lightning_sharded.sharding.units.unit import State, Unit

AUTO_RESIDENT_SHARE = 0.25
_AUTO = 2**62  # It gives way to any number.


class GatherScheduler:
    """Every gather and every reduction of one model's units starts here."""

    def __init__(self, engine: Engine, lockstep: Lockstep) -> None:
        self.units = engine.units
        self.registries = {loop: Registry[Unit]() for loop in LOOPS}
        self._resident_bytes: int | Literal["auto"] = 0
        self._evaluation_bytes = self._training_bytes = 0  # what "auto" stands for
        self._engine, self._lockstep, self._mesh = engine, lockstep, engine.mesh
        self._loop: str | None = None
        self._registry: Registry[Unit] | None = None  # None outside steps
        self._gathered: list[Unit] = []  # for their next use, or for one in progress
        self._resident: set[Unit] = set()  # until the loop ends or the weights change
        self._room = 0
        self.steps = 0

    def set_budget(self, resident_bytes: int | Literal["auto"]) -> None:
        """Set how many bytes of weights may stay gathered, from the next step on. A collective.

        The lowest budget wins, and each unit counts as large as on any peer. Peers that kept
        different units would wait in different collectives.
        """
        mesh, sizes = self._mesh, [unit.gathered_bytes for unit in self.units]
        everyones = gather_objects(sizes, mesh.tensor_parallel.control)
        for unit in self.units:
            unit.gathered_bytes = max(peer[unit.index] for peer in everyones)
        self._training_bytes = 0
        own = _AUTO if resident_bytes == "auto" else min(resident_bytes, _AUTO - 1)
        lowest, _ = extremes(own, mesh.world.control)
        self._resident_bytes, self._loop = "auto" if lowest == _AUTO else lowest, None

    def measure_free_memory(self, most: int | None = None) -> None:
        """Settle what "auto" means for the evaluation loop that starts now. A collective.

        Args:
            most: The bytes that are free under the user's limit, if there is one.
        """
        if self.is_automatic:
            self.drain()
            free = free_memory(self._mesh.device, self._mesh.layout.world_size)
            own = int(AUTO_RESIDENT_SHARE * (free if most is None else min(free, most)))
            self._evaluation_bytes, _ = extremes(own, self._mesh.world.control)
            self._loop = None

    @property
    def is_automatic(self) -> bool:
        """Whether the budget follows the free memory."""
        return self._resident_bytes == "auto" and bool(self.units)

    @property
    def resident_units(self) -> int:
        """How many stay gathered now."""
        return len(self._resident)

    @property
    def training_budget(self) -> int:
        """The bytes that training may spend to communicate less."""
        return self._budget("fit")

    def set_spare_memory(self, nbytes: int, loop: str) -> None:
        """Settle what "auto" means for the loop's next step. All peers must bring one number."""
        # Gradients get none of it: reducing them later would round in another way.
        nbytes = min(nbytes, sum(unit.gathered_bytes for unit in self.units))
        if not self.is_automatic or nbytes == self._budget(loop):
            return
        self._loop = None
        if loop == "fit":
            self._training_bytes = nbytes
        else:
            self._evaluation_bytes = nbytes

    def keeps_all_units(self, loop: str) -> bool:
        """Whether the loop's budget holds the whole model. All ranks get the same answer."""
        return sum(unit.gathered_bytes for unit in self.units) <= self._budget(loop)

    @property
    def room_for_gradients(self) -> int:
        """The bytes of the training budget that are left once all weights are resident."""
        return self._budget("fit") - sum(unit.gathered_bytes for unit in self.units)

    def begin_step(self, loop: str, route: Hashable) -> None:
        """Start to prefetch by the order of this loop and route."""
        self.steps += self._registry is None  # Under Fabric, a step may have several calls.
        if loop != self._loop:
            self.drain()
            self._loop = loop
            self._room = self._budget(loop)
        self._registry, self._engine.loop = self.registries[loop], loop
        self._registry.begin_step(route)

    def end_step(self) -> None:
        """Stop prefetching, and release all that is not resident."""
        try:
            self.release_unneeded()
        finally:
            self._registry = self._engine.loop = None

    def fetch(self, unit: Unit, request: Request) -> None:
        """Have the unit gathered, and the next one on its way."""
        registry = self._registry
        upcoming = registry.note_use(unit) if registry else []
        self._release_idle(but=[unit, *upcoming])
        if unit.was_written or (unit in self._resident and unit.is_outdated()):
            unit.release()
        if registry and unit in registry.in_flight:
            registry.in_flight.remove(unit)
        elif unit.state is State.SHARDED:
            self._start(unit, request)
            if registry:
                registry.on_demand += 1
        unit.finish_gather()
        self._keep(unit)
        if registry and self._engine.options.prefetch:
            self._prefetch(registry, upcoming, request)

    def refresh(self, unit: Unit) -> None:
        """Gather again a unit that was written to in the middle of its own call."""
        unit.release()
        self._start(unit, Request.GATHER)
        unit.finish_gather()
        unit.watch_for_writes()

    def after_use(self) -> None:
        """Release idle units at once, if no step will come to do so."""
        if self._registry is None:
            self._release_idle(but=[])

    def reduce(self, unit: Unit) -> None:
        """Reduce the unit's gradients, if this rank has any."""
        if unit.kept:
            unit.keep_gradients()
        if any(mask := unit.gradient_mask()):
            if self._lockstep.ask(Request.REDUCE, unit.index, zlib.crc32(bytes(mask)), mask):
                unit.reduce_gradients(mask)
            else:
                self._engine.server.reduce_union(unit)

    def release_unneeded(self) -> None:
        """Leave nothing in flight, and nothing gathered that is neither resident nor in use."""
        if self._registry:
            self._drop_in_flight(self._registry, but=[])
            self._registry.note_drain()
        self._release_idle(but=[])

    def drain(self, keeps_frozen: bool = False) -> None:
        """Release all units that are not in use, also the resident ones.

        Args:
            keeps_frozen: Whether those stay resident that an optimizer's step leaves alone.
        """
        leaving = [unit for unit in self._resident if not (keeps_frozen and unit.is_frozen())]
        self._gathered += leaving
        self._room += sum(unit.gathered_bytes for unit in leaving)
        self._resident.difference_update(leaving)
        self.release_unneeded()

    def _start(self, unit: Unit, request: Request) -> None:
        self._lockstep.ask(request, unit.index)
        unit.start_gather()

    def _keep(self, unit: Unit) -> None:
        if unit in self._resident or unit in self._gathered:
            return
        if self._registry and unit.gathered_bytes <= self._room:
            self._room -= unit.gathered_bytes
            self._resident.add(unit)
        else:
            self._gathered.append(unit)

    def _prefetch(self, registry: Registry[Unit], upcoming: list[Unit], request: Request) -> None:
        if upcoming:
            self._drop_in_flight(registry, but=upcoming)
        wanted = next((unit for unit in upcoming if unit.state is State.SHARDED), None)
        if wanted is not None and not registry.in_flight:
            self._start(wanted, request)
            registry.in_flight.append(wanted)
            registry.prefetched += 1

    def _drop_in_flight(self, registry: Registry[Unit], but: list[Unit]) -> None:
        for unit in [unit for unit in registry.in_flight if unit not in but]:
            registry.in_flight.remove(unit)
            registry.wasted += 1
            unit.release()

    def _release_idle(self, but: list[Unit]) -> None:
        for unit in [u for u in self._gathered if not (u.callers or u.holds or u in but)]:
            self._gathered.remove(unit)
            unit.release()

    def _budget(self, loop: str) -> int:
        if self._resident_bytes != "auto":
            return self._resident_bytes
        return self._training_bytes if loop == "fit" else self._evaluation_bytes
