"""A tensor that is still on disk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    tensor_without_storage,
    tree_map_only,
)

_METADATA = frozenset(
    "shape dtype device ndim layout requires_grad is_meta is_cuda is_cpu is_sparse is_quantized "
    "is_leaf grad_fn size dim numel element_size is_floating_point is_complex __len__ "
    "__hash__".split()
)


class StoredChunk(NamedTuple):
    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[], Tensor]


class StoredTensor(Tensor):
    """`read_into` reads only one box. Any tensor operation reads it all, and may edit that copy."""

    chunks: Sequence[StoredChunk]
    loaded: Tensor | None

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[StoredChunk]):  # type: ignore[no-untyped-def]
        tensor = tensor_without_storage(cls, shape, dtype)
        tensor.chunks, tensor.loaded = chunks, None
        return tensor

    def read_into(self, target: Tensor, offsets: Sequence[int]) -> None:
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

    def load(self) -> Tensor:
        if self.loaded is None:
            whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            self.read_into(whole, [0] * whole.ndim)
            self.loaded = whole
        return self.loaded

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if called_name(func) in _METADATA:
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(StoredTensor, StoredTensor.load, (args, kwargs or {}))
        return func(*args, **kwargs)


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - o, b - o) for a, b, o in zip(low, high, origin, strict=True))


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, StoredTensor) else value
