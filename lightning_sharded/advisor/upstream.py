"""The private names of torch that the estimate needs. Each has a test."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]


def count_results(operator: Any) -> int:
    """Return how many values an operator returns."""
    return len(operator._schema.returns)


def writes_in_place(operator: Any) -> bool:
    """Whether an operator writes to one of its arguments."""
    return bool(operator._schema.is_mutable)
