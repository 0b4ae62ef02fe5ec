"""Writes through a view of a sharded tensor, as in `weight[0].zero_()`. The view is of a copy."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from lightning_sharded.shards import fill_from_whole
from lightning_sharded.upstream import as_plain_tensors, local_of, version_of

WATCHED = 256


class Views:
    """Keeps the latest copy until the next use of any sharded tensor, to carry a write back."""

    def __init__(self) -> None:
        self.before_write: Callable[[], None] = lambda: None
        self._latest: list[tuple[Tensor, Tensor, int]] = []
        self._released: deque[tuple[Tensor, int]] = deque(maxlen=WATCHED)

    def watch(self, sharded: Tensor, copy: Tensor) -> None:
        is_own_storage = copy.untyped_storage() is local_of(sharded).untyped_storage()
        if not (is_own_storage or copy.is_inference()):
            self._latest.append((sharded, copy.detach(), version_of(copy)))

    def carry_back(self) -> None:
        while self._latest:
            sharded, copy, version = self._latest.pop()
            if version_of(copy) != version:
                if getattr(sharded, "weight_index", None) is not None:
                    self.before_write()
                with as_plain_tensors():
                    fill_from_whole(sharded, copy)
            copy.data = copy.new_empty(0)  # It still shares the count of writes.
            self._released.append((copy, version_of(copy)))

    def check(self) -> None:
        self.carry_back()
        lost = any(version_of(copy) != version for copy, version in self._released)
        self._released.clear()
        if lost:
            raise RuntimeError(
                "A view of a sharded tensor was kept and written to later, and such a view is of "
                "a copy. Write to the tensor itself instead: `weight[0] = 0`."
            )
