"""torchao's linear layer for training in float8. Its weight is a plain parameter."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.parallel.tensor.linears.plain import LinearKind

KERNEL_MULTIPLE = 16


class Float8(LinearKind):
    """A layer that `convert_to_float8_training` has made."""

    is_plain = False

    @override
    def matches(self, layer: nn.Module) -> bool:
        kind = type(layer)
        return kind.__name__ == "Float8Linear" and kind.__module__.startswith("torchao.")

    @override
    def why_not_length(self, layer: Any, length: int) -> str | None:
        if layer.config.emulate or length % KERNEL_MULTIPLE == 0:
            return None
        return f"float8 needs each rank's width to be a multiple of {KERNEL_MULTIPLE}"

    @override
    def _product(self, layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with_part = SimpleNamespace(**vars(layer) | {"weight": weight, "bias": bias})
        output: Tensor = type(layer).forward(with_part, input)
        return output.clone()  # It is a custom Function's view, which an all-reduce may not write.
