"""torchao's quantized optimizer state: tensor classes with `codes`, and a `scale` per block."""

import copy
from typing import Any

from torch import Tensor

PARTS = ("codes", "scale")


def is_quantized_state(value: object) -> bool:
    """Whether it is an instance of one of those classes."""
    return isinstance(value, Tensor) and type(value).__module__.startswith("torchao.optim.")


def with_parts(state: Tensor, **parts: Any) -> Tensor:
    """Return a copy of the state with other `PARTS`. They are not checked, so any value will do."""
    changed = copy.copy(state)
    changed.__dict__ = vars(state) | parts
    return changed


def rebuilt(state: Any, **parts: Tensor) -> Tensor:
    """Return state of the same kind around these parts, with their shape and on their device."""
    names, attributes = state.__tensor_flatten__()
    device = parts["codes"].device
    inner = {
        name: parts[name] if name in parts else getattr(state, name).to(device) for name in names
    }
    made: Tensor = type(state).__tensor_unflatten__(inner, attributes)
    return made
