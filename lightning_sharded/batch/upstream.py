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
    return any(each is mode for each in _get_current_function_mode_stack())


def switch(mode: TorchFunctionMode, on: bool) -> None:
    """Turn a mode on or off at any time, which `with` cannot do.

    It goes below the modes that others have entered, so each of those still exits as it expects.
    torch keeps the mode of the default device at the very bottom.
    """
    others = _get_current_function_mode_stack()
    for _ in others:
        _pop_mode()
    modes = [each for each in others if each is not mode]
    if on:
        modes.insert(sum(isinstance(each, DeviceContext) for each in modes), mode)
    for each in modes:
        _push_mode(each)
