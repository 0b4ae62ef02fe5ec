"""A tensor that is still on disk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.upstream import (
    tensor_without_storage,
)


class StoredChunk(NamedTuple):
    """A box of a stored tensor, and the function that reads it."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[], Tensor]


class StoredTensor(LazyTensor):
    """`read_into` reads only one box. Any tensor operation reads it all, and may edit that copy."""

    chunks: Sequence[StoredChunk]
    loaded: Tensor | None

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[StoredChunk]):  # type: ignore[no-untyped-def]
        """Make a tensor whose values are the chunks, none of which is read yet."""
        tensor = tensor_without_storage(cls, shape, dtype)
        tensor.chunks, tensor.loaded = chunks, None
        return tensor

    def read_into(self, target: Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the box that starts at `offsets`, reading no other chunks."""
        ends = [offset + size for offset, size in zip(offsets, target.shape, strict=True)]
        if self.loaded is not None:
            target.copy_(self.loaded[tuple(map(slice, offsets, ends))])
            return
        filled = 0
        for chunk in self.chunks:
            low = [max(a, b) for a, b in zip(offsets, chunk.offsets, strict=True)]
            high = [min(e, o + n) for e, o, n in zip(ends, chunk.offsets, chunk.sizes, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                part = target[_box(low, high, offsets)]
                part.copy_(chunk.read()[_box(low, high, chunk.offsets)])
                filled += part.numel()
        if filled != target.numel():
            raise CheckpointError("The chunks of a stored tensor do not cover it exactly once.")

    @override
    def materialize(self) -> Tensor:
        if self.loaded is None:
            whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            self.read_into(whole, [0] * whole.ndim)
            self.loaded = whole
        return self.loaded

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.compute(func, args, kwargs or {})


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - o, b - o) for a, b, o in zip(low, high, origin, strict=True))


def loaded(value: Any) -> Any:
    """Return a stored tensor as a plain one, and any other value as it is."""
    return value.materialize() if isinstance(value, StoredTensor) else value
