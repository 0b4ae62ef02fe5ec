"""The private names of torch's function modes and of BatchNorm that we use. Each has a test."""

from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext

BatchNorm = _BatchNorm
"""The base of all of torch's BatchNorm layers."""


def is_on(mode: TorchFunctionMode) -> bool:
    """Whether this thread's torch calls go through the mode."""
    return mode in _get_current_function_mode_stack()


def switch(mode: TorchFunctionMode, on: bool) -> None:
    """Turn a mode on or off at any time, which `with` cannot do.

    It goes below the modes that others have entered, so each of those still exits as it expects.
    Only that of `set_default_device` stays at the very bottom, where torch looks for it.
    """
    others = _get_current_function_mode_stack()
    if others == ([] if on else [mode]):  # as around each layer
        _push_mode(mode) if on else _pop_mode()
        return
    for _ in others:
        _pop_mode()
    modes = [each for each in others if each is not mode]
    if on:
        # `with torch.device(...)` has the same class, but never calls its `__enter__`.
        is_default = [isinstance(m, DeviceContext) and hasattr(m, "old_device") for m in modes]
        modes.insert(sum(is_default), mode)
    for each in modes:
        _push_mode(each)
