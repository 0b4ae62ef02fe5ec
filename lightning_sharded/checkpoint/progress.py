"""A progress bar for saves, loads and exports that take long."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from tqdm import tqdm  # type: ignore[import-untyped]

T = TypeVar("T")
QUIET_SECONDS = 5.0
LEAST_BYTES = 2**24


class Bar(NamedTuple):
    """What a bar shows."""

    description: str
    nbytes: int


class _Tqdm(tqdm):
    monitor_interval = 0  # or it would leave a thread behind


def with_progress(items: Iterable[T], bar: Bar | None, bytes_of: Callable[[T], int]) -> Iterator[T]:
    """Yield the items, and show the bar once that has taken a few seconds."""
    if bar is None or bar.nbytes < LEAST_BYTES:
        yield from items
        return
    options = {"unit": "B", "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
    with _Tqdm(desc=bar.description, total=bar.nbytes, **options) as shown:
        for item in items:
            yield item
            shown.update(bytes_of(item))
