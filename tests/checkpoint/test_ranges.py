"""Ranges for an object store hold every extent, and stay within their bounds."""

import random

from lightning_sharded.checkpoint.format.chunks import Extent
from lightning_sharded.checkpoint.storage import ranges


def test_any_extents_come_back_with_their_own_bytes(monkeypatch):
    monkeypatch.setattr(ranges, "LARGEST_GAP", 10)
    monkeypatch.setattr(ranges, "LARGEST_REQUEST", 100)
    draw = random.Random(0)
    files = {name: draw.randbytes(2000) for name in "ab"}
    for _ in range(100):
        count = draw.randint(0, 60)
        extents = {
            Extent(draw.choice("ab"), draw.randrange(1800), draw.randint(1, 150), 0)
            for _ in range(count)
        }
        fetched = ranges.fetch_in_parallel(extents, lambda r: files[r.file][r.start : r.end])
        assert dict(fetched) == {e: files[e.file][e.start :][: e.length] for e in extents}
        for each in ranges.joined(extents):
            assert each.end - each.start <= max(100, each.extents[0].length)
            wanted = sum(extent.length for extent in each.extents)
            assert each.end - each.start <= wanted + 10 * (len(each.extents) - 1)
