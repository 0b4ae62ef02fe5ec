"""Weights that are known by their shapes, and are read or computed only when needed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor


class Unread(NamedTuple):
    """A tensor on the meta device, and the function that gives its values."""

    like: Tensor
    read: Callable[[], Tensor]


class ComputedTogether:
    """Tensors that one call makes. They are held from the first read until each has been read."""

    def __init__(self, compute: Callable[[], dict[str, Tensor]]) -> None:
        self._compute = compute
        self._waiting: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        """Return the tensor of this name, and let go of it."""
        if name not in self._waiting:
            self._waiting = self._compute()
        return self._waiting.pop(name)


def converted(
    sources: Mapping[str, Unread], convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
) -> dict[str, Unread]:
    """Return what `convert` makes of the sources, with none read yet. It runs on their shapes."""
    results = ComputedTogether(lambda: convert({key: s.read() for key, s in sources.items()}))
    shapes = convert({key: source.like for key, source in sources.items()})
    return {name: Unread(like, partial(results.read, name)) for name, like in shapes.items()}
