"""BatchNorm with the statistics of the global batch, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.batch import upstream
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.tensors.lazy import materialized

Gather = Callable[[Tensor, int], Tensor]
"""Stacks the ranks' statistics of the layer with this number. Gradients flow back through it."""


class GlobalBatchNorm:
    """Makes the BatchNorm layers of one model span the data-parallel ranks.

    Args:
        applies: Whether a call at this moment is of a global batch.
    """

    def __init__(self, gather: Gather, applies: Callable[[], bool]) -> None:
        self._gather, self._applies = gather, applies
        self._numbers: dict[nn.Module, int] = {}

    def take_up(self, model: nn.Module) -> None:
        """Wrap the model's layers, also the user's own that call `F.batch_norm`."""
        for module in model.modules():
            is_norm = isinstance(module, upstream.BatchNorm) or hasattr(module, "running_var")
            if is_norm and module not in self._numbers:
                self._numbers[module] = len(self._numbers)
                wrap_forward(module, partial(self._call, module))

    @torch.compiler.disable
    def _call(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # torch's own needs GPUs, and would count a batch once for each peer.
        if (
            isinstance(module, nn.SyncBatchNorm)
            and type(module).forward is nn.SyncBatchNorm.forward
        ):
            forward = partial(upstream.BatchNorm.forward, module)
        uses_stored = not module.training and getattr(module, "running_var", None) is not None
        if uses_stored or not self._applies():
            return forward(*args, **kwargs)
        with _Replacing(partial(_batch_norm, self._gather, self._numbers[module])):
            return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    """A subclass may do more in its forward, as timm's does."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        takes_statistics = func is F.batch_norm and kwargs["training"]
        return (self._batch_norm if takes_statistics else func)(*args, **(kwargs or {}))


def _batch_norm(
    gather: Gather,
    number: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    input = materialized(input)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    count = values.numel() // values.size(1)
    dims, by_channel = [0, *range(2, values.ndim)], [-1] + [1] * (values.ndim - 2)
    if count:
        own_var, own_mean = torch.var_mean(values, dims, correction=0)
    else:
        own_var = own_mean = values.sum(dims)
    own = torch.stack([own_mean, own_var, torch.full_like(own_mean, count)])
    means, variances, counts = gather(own, number).unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (means * shares).sum(0)
    var = ((variances + (means - mean).square()) * shares).sum(0)
    with torch.no_grad():
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            unbiased = var * total / (total - 1).clamp(min=1)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    scale = (var + eps).rsqrt() if weight is None else (var + eps).rsqrt() * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return torch.addcmul(shift.view(by_channel), values, scale.view(by_channel)).to(input.dtype)
