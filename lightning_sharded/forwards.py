"""Putting code around one module's `forward`, without changing its class."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn


class _WrappedForward:
    def __init__(self, inner: Callable[..., Any], around: Callable[..., Any]) -> None:
        # Callers inspect the signature of forward, as Hugging Face's generate does.
        functools.update_wrapper(self, inner, updated=())
        self._inner = inner
        self._around = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._inner, *args, **kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A sharded model cannot be copied or pickled, since each rank holds only a part. Make "
            "the copy in __init__ or configure_model, or use trainer.save_checkpoint."
        )


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Make `module.forward(...)` call `around(old_forward, ...)`.

    Unlike a hook, this also holds for code that calls `forward` directly.
    """
    module.forward = _WrappedForward(module.forward, around)
