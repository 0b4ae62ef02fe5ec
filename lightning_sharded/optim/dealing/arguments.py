"""The arguments of an ATen operation, and the shapes of its results.

A step notes thousands of operations. pytree and the meta device would take longer for them than a
GPU takes for the arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
Options = dict[str, Any]


def tensors_in(args: Arguments, kwargs: Options) -> list[Tensor]:
    """Return the tensors among the arguments, which nest no deeper than one list."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def replacing(
    kind: type, replace: Callable[[Any], Any], args: Arguments, kwargs: Options
) -> tuple[Arguments, Options]:
    """Return the arguments with `replace(x)` for each `x` of that class. Lists become tuples."""

    own_args = tuple(_replaced(value, kind, replace) for value in args)
    return own_args, {name: _replaced(value, kind, replace) for name, value in kwargs.items()}


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple):
        return tuple(_replaced(each, kind, replace) for each in value)
    return value


class _Described(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def on_meta(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device="meta")
        return empty.set_(empty.untyped_storage(), self.offset, self.shape, self.stride)


def result_on_meta(operation: Any, args: Arguments, kwargs: Options) -> Any:
    """Return the result's shapes, strides and dtypes, as meta tensors that must not be changed."""
    args, kwargs = replacing(Tensor, _described, args, kwargs)
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return _result_on_meta(operation, *args, **kwargs)


def _described(tensor: Tensor) -> _Described:
    return _Described(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


@functools.lru_cache(maxsize=4096, typed=True)
def _result_on_meta(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    likes, options = replacing(_Described, _Described.on_meta, args, kwargs)
    with torch.inference_mode(False):
        return operation(*likes, **options)
