"""torchao's linear layer for training in float8. Its weight is a plain parameter."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

KERNEL_MULTIPLE = 16


def is_float8_linear(module: nn.Module) -> bool:
    """Whether it is a layer that `convert_to_float8_training` has made."""
    kind = type(module)
    return kind.__name__ == "Float8Linear" and kind.__module__.startswith("torchao.")


def float8_product(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return what the layer would give if it had this weight and this bias."""
    with_part = SimpleNamespace(**vars(layer) | {"weight": weight, "bias": bias})
    output: Tensor = type(layer).forward(with_part, input)
    return output.clone()  # It is a custom Function's view, which an all-reduce may not write to.


def suits_kernel(layer: Any, length: int) -> bool:
    """Whether a linear layer of any kind can multiply matrices with a side of this length."""
    return not is_float8_linear(layer) or layer.config.emulate or length % KERNEL_MULTIPLE == 0
