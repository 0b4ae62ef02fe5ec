"""Walking the containers that users' code passes around.

torch's pytrees stop at any class that is not registered with them, and batches and outputs are
often such classes: a `BatchEncoding`, a dataclass, a distribution.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

_LEAVES = (Tensor, np.ndarray, str, bytes, int, float)


def entry_of(batch: Any, name: str) -> Any:
    """Return a mapping's entry, or None. Some raise no KeyError, and so break `get`."""
    return batch[name] if isinstance(batch, Mapping) and name in list(batch) else None


def leaves_in(value: Any, objects: bool = True, last: int = 0, depth: int = 6) -> Iterator[Any]:
    """Yield the tensors, arrays, texts and numbers in nested containers.

    Args:
        objects: Whether to look at the attributes of other objects, but for modules and iterators.
        last: If not 0, only so many items at the end of each list are searched.
    """
    children: Iterable[Any] = ()
    if isinstance(value, _LEAVES):
        yield value
    elif isinstance(value, list | tuple):
        children = deque(value, last) if 0 < last < len(value) else value
    elif isinstance(value, Mapping):
        children = value.values()
    elif objects and not isinstance(value, nn.Module | Iterator):
        children = getattr(value, "__dict__", {}).values()
    if depth > 0:
        for child in children:
            yield from leaves_in(child, objects, last, depth - 1)
