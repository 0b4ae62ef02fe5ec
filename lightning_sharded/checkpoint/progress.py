"""A progress bar for saves, loads and exports that take long."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from lightning_sharded.comm.progress import progress_bar

T = TypeVar("T")
LEAST_BYTES = 2**24


class Bar(NamedTuple):
    """What a bar shows."""

    description: str
    nbytes: int


def with_progress(items: Iterable[T], bar: Bar | None, bytes_of: Callable[[T], int]) -> Iterator[T]:
    """Yield the items, and show the bar once that has taken a few seconds."""
    if bar is None or bar.nbytes < LEAST_BYTES:
        yield from items
        return
    with progress_bar(*bar) as shown:
        for item in items:
            yield item
            shown.update(bytes_of(item))
