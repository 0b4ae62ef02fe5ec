"""The gathers and reductions of one pass, which ranks can agree on all at once."""

import zlib
from typing import Any

Line = tuple[int, Any]  # a request and its note


class Script:
    """Once two passes in a row have been alike, the next follows them without asking."""

    def __init__(self) -> None:
        self._earlier: list[Line] | None = None
        self._latest: list[Line] | None = None
        self.to_come: list[Line] = []  # last first

    def fingerprint(self) -> int:
        """Of what this rank would follow."""
        is_steady = self._latest is not None and self._latest == self._earlier
        return zlib.crc32(repr(self._latest).encode()) if is_steady else 0

    def begin(self, is_shared: bool) -> None:
        """`is_shared` says whether all ranks have the same fingerprint."""
        follows = is_shared and self.fingerprint()
        self.to_come = list(reversed(self._latest or [])) if follows else []
        self._earlier, self._latest = self._latest if is_shared else None, []

    def record(self, line: Line) -> None:
        if self._latest is not None:
            self._latest.append(line)

    def spoil(self) -> None:
        self._latest, self.to_come = None, []
