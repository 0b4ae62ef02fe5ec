"""The recorded order and the gathers in flight of one model in one loop."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

LOOPS = ("fit", "validate", "test", "predict")
LOOKAHEAD = 2

U = TypeVar("U", bound=Hashable)


@dataclass(frozen=True)
class InflightStats:
    """One loop's counts of weight gathers. The first three are totals since the model was sharded.

    Attributes:
        prefetched: Gathers that started ahead of their use.
        on_demand: Gathers that started when the weights were already needed.
        wasted: Gathers that were prefetched, and dropped unused.
        in_flight: Gathers that were prefetched, and are neither used nor dropped yet.
    """

    prefetched: int = 0
    on_demand: int = 0
    wasted: int = 0
    in_flight: int = 0


class Registry(Generic[U]):
    """Predicts a step's uses of units from the last step on the same route."""

    def __init__(self) -> None:
        self.in_flight: list[U] = []
        self.prefetched = self.on_demand = self.wasted = 0
        # None in an order marks a drain: nothing may be fetched across it.
        self._orders: dict[Hashable, list[U | None]] = {}
        self._expected: list[U | None] = []
        self._seen: list[U | None] = []
        self._cursor = 0

    @property
    def stats(self) -> InflightStats:
        """The counts so far."""
        return InflightStats(self.prefetched, self.on_demand, self.wasted, len(self.in_flight))

    def begin_step(self, route: Hashable) -> None:
        """Start to record a step, and to predict it from the last one on this route."""
        self._expected = self._orders.get(route, [])
        self._seen = self._orders[route] = []
        self._cursor = 0

    def note_use(self, unit: U) -> list[U]:
        """Record a use, and return the units that are likely to come next."""
        self._advance_to(unit)
        upcoming = []
        for expected in self._expected[self._cursor : self._cursor + LOOKAHEAD]:
            if expected is None:
                break
            upcoming.append(expected)
        return upcoming

    def note_drain(self) -> None:
        """Record a point across which nothing may be prefetched."""
        if self._seen and self._seen[-1] is not None:
            self._advance_to(None)

    def _advance_to(self, unit: U | None) -> None:
        self._seen.append(unit)
        # After a detour, the order is picked up again at the unit's next known use.
        with contextlib.suppress(ValueError):
            self._cursor = self._expected.index(unit, self._cursor) + 1
