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
        given = {id(storage) for storage in storages_in((args, kwargs))}
        for storage in storages_in(result):
            if id(storage) not in given:
                self.add(storage)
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

    def finish(self) -> tuple[list[int], int]:
        """Return the bytes in use at each moment, and apart from those the bytes that remain."""
        changes, remaining = list(self._changes), 0
        for place, _ in list(self._alive.values()):
            remaining += changes[place]
            changes[place] = 0
        self._alive.clear()
        levels = [0]
        for change in changes:
            levels.append(levels[-1] + change)
        return levels, remaining
