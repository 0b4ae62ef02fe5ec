"""The private names of torch that the memory budget needs. Each has a test."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

without_torch_functions = torch._C.DisableTorchFunction
"""A context in which no `__torch_function__` runs, of a subclass or of a mode."""


def packed_operand(node: Any, name: str) -> Any:
    """Return what a pack hook gave for this operand of an autograd node, or None if not saved."""
    return getattr(getattr(node, f"_raw_saved_{name}"), "data", None)


def saved_argument(node: Any, name: str) -> Any:
    """Return an argument of an autograd node's operation that is no tensor."""
    return getattr(node, f"_saved_{name}")


def result_dtype(node: Any) -> torch.dtype:
    """Return the dtype of the first result of an autograd node's operation."""
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype


def switch_outermost_mode(mode: TorchDispatchMode, is_on: bool) -> None:
    """Put a dispatch mode under all others or remove it, so that theirs can end in any order."""
    count = torch._C._len_torch_dispatch_stack()
    innermost_first = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    others = [other for other in reversed(innermost_first) if other is not mode]
    for each in [mode, *others] if is_on else others:
        torch._C._push_on_torch_dispatch_stack(each)
