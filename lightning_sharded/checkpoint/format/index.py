"""The table at the end of a rank's file, which says where that rank's chunks of grids are."""

from collections.abc import Mapping

import numpy as np

from lightning_sharded.checkpoint.format.chunks import Extent, Lookup

NUMBER = np.dtype("<i8")
COLUMNS = 5  # tensor, first element, start, length, crc32
ROW_BYTES = COLUMNS * NUMBER.itemsize


def index_bytes(extents: Mapping[Lookup, Extent]) -> bytes:
    """Return the index of one file's chunks."""
    rows = sorted(
        (lookup.tensor, lookup.first_element, extent.start, extent.length, extent.crc32)
        for lookup, extent in extents.items()
    )
    return np.array(rows, NUMBER).tobytes()


class Index:
    """The index that lies at `extent`. It stays an array, since an export holds every file's."""

    def __init__(self, data: bytes, extent: Extent) -> None:
        self._extent = extent
        self._rows = np.frombuffer(data, NUMBER).reshape(-1, COLUMNS)
        self._tensors = self._rows[:, 0].copy()  # A search needs consecutive numbers.

    def find(self, lookup: Lookup) -> Extent | None:
        """Return where the chunk is, or None if the file has no such chunk."""
        low, high = self._tensors.searchsorted((lookup.tensor, lookup.tensor + 1))
        for _, first_element, start, length, crc32 in self._rows[low:high].tolist():
            is_inside = 0 <= start <= self._extent.start - length
            if (first_element, length) == (lookup.first_element, lookup.length) and is_inside:
                return Extent(self._extent.file, start, length, crc32)
        return None
