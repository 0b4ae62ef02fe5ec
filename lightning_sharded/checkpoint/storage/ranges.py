"""Fetching many ranges of bytes from an object store, where each request is a round trip."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from lightning_sharded.checkpoint.format.chunks import Extent

# Reading through a gap of this size takes less time than a request of its own.
LARGEST_GAP = 2**18
# A rank holds up to the product of these two, beside its share. One chunk is never divided.
LARGEST_REQUEST = 2**24
PARALLEL_REQUESTS = 8


@dataclass
class Range:
    """Bytes of one file that are fetched in one request, and the extents that lie in them."""

    file: str
    start: int
    end: int
    extents: list[Extent]

    def can_take(self, extent: Extent) -> bool:
        """Whether an extent that starts no earlier is worth adding."""
        is_near = extent.file == self.file and extent.start - self.end <= LARGEST_GAP
        return is_near and extent.start + extent.length - self.start <= LARGEST_REQUEST


def joined(extents: Iterable[Extent]) -> list[Range]:
    """Return few ranges that hold all the extents."""
    ranges: list[Range] = []
    for extent in sorted(extents, key=lambda extent: (extent.file, extent.start)):
        if not (ranges and ranges[-1].can_take(extent)):
            ranges.append(Range(extent.file, extent.start, extent.start, []))
        ranges[-1].end = max(ranges[-1].end, extent.start + extent.length)
        ranges[-1].extents.append(extent)
    return ranges


def fetch_in_parallel(
    extents: Iterable[Extent], fetch: Callable[[Range], bytes]
) -> Iterator[tuple[Extent, memoryview]]:
    """Yield each extent with its bytes, in no given order. `fetch` makes one request."""
    under_way: deque[tuple[Range, Future[bytes]]] = deque()

    def finish_oldest() -> Iterator[tuple[Extent, memoryview]]:
        fetched, request = under_way.popleft()
        data = memoryview(request.result())
        for extent in fetched.extents:
            start = extent.start - fetched.start
            yield extent, data[start : start + extent.length]

    with ThreadPoolExecutor(PARALLEL_REQUESTS, "sharded2d-fetch") as pool:
        for wanted in joined(extents):
            if len(under_way) == PARALLEL_REQUESTS:
                yield from finish_oldest()
            under_way.append((wanted, pool.submit(fetch, wanted)))
        while under_way:
            yield from finish_oldest()
