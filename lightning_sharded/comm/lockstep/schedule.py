"""The gathers and reductions of one pass, which ranks can agree on all at once."""

import zlib
from typing import Any

Recorded = tuple[int, Any]  # an encoded request, and its note


class CachedSchedule:
    """The requests of one kind of pass. After two alike passes in a row, the next replays them."""

    def __init__(self) -> None:
        self._earlier: list[Recorded] | None = None
        self._latest: list[Recorded] | None = None
        self.to_come: list[Recorded] = []  # last first

    def fingerprint(self) -> int:
        """Return a checksum of what this rank would replay, or 0 if it would replay nothing."""
        is_steady = self._latest is not None and self._latest == self._earlier
        return zlib.crc32(repr(self._latest).encode()) if is_steady else 0

    def begin(self, is_shared: bool) -> None:
        """Start a pass. `is_shared` says whether all ranks have the same fingerprint."""
        replays = is_shared and self.fingerprint() != 0
        self.to_come = list(reversed(self._latest or [])) if replays else []
        self._earlier = self._latest if is_shared else None
        self._latest = []

    def record(self, entry: Recorded) -> None:
        """Add a request that all ranks have made in this pass."""
        if self._latest is not None:
            self._latest.append(entry)

    def invalidate(self) -> None:
        """Forget this pass, so that it takes two more alike ones to replay again."""
        self._latest, self.to_come = None, []
