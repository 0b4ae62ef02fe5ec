"""Measuring the memory of a step's tensors.

The CPU's allocator keeps no count, and a GPU's peak cannot be reset without changing what the
user's own monitoring reads. So this watches the results of operations.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.runtime.memory.upstream import TorchDispatchMode, without_torch_functions
from lightning_sharded.tensors.nested import leaves_in

# These kernels make a tensor of about their largest operand's size, which no result shows.
WITH_WORKSPACE = ("logsumexp", "convolution")


def storages_in(value: Any) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each dense tensor in nested containers, but for wrapper classes."""
    for leaf in leaves_in(value, objects=False):
        if isinstance(leaf, Tensor) and has_storage(leaf):
            with without_torch_functions():
                storage = leaf.untyped_storage()
            yield storage


def has_storage(tensor: Tensor) -> bool:
    """Whether the tensor's values lie in one storage of its own."""
    with without_torch_functions():
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return not (is_wrapper or tensor.is_nested) and tensor.layout == torch.strided


class Meter(TorchDispatchMode):
    """Notes when each new storage on the device is made and freed."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._changes: list[int] = []  # in bytes, in order
        self._alive: dict[int, tuple[int, Any]] = {}  # by id: its place in the changes

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled blocks would run eagerly.

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_functions():
            result = func(*args, **(kwargs or {}))
        given = {id(storage): storage.nbytes() for storage in storages_in((args, kwargs))}
        for storage in storages_in(result):
            if id(storage) not in given:
                self.add(storage)
        if func.__name__.startswith(WITH_WORKSPACE):
            workspace = max(given.values(), default=0)
            self._changes += workspace, -workspace
        return result

    def add(self, storage: torch.UntypedStorage) -> None:
        """Count the storage from now until it is freed."""
        key, size = id(storage), storage.nbytes()
        if key in self._alive or storage.device.type != self._device.type:
            return

        def on_free(_: object) -> None:
            self._alive.pop(key, None)
            self._changes.append(-size)

        self._alive[key] = len(self._changes), weakref.ref(storage, on_free)
        self._changes.append(size)

    @property
    def now(self) -> int:
        """The present moment, as an index into the levels that `finish` returns."""
        return len(self._changes)

    def finish(self, since: int) -> tuple[list[int], int]:
        """Return the bytes in use at each moment, and the bytes made `since` then that remain.

        Those that remain count only at the moment when they were made. They are gradients, which
        have room of their own, but which a later batch may make anew and add to the earlier ones.
        """
        remaining = {place for place, _ in list(self._alive.values()) if place >= since}
        self._alive.clear()
        levels, level = [0], 0
        for place, change in enumerate(list(self._changes)):
            levels.append(level + change)
            level += 0 if place in remaining else change
        return levels, sum(self._changes[place] for place in remaining)
