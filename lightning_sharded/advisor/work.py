"""What an operation costs a device, from the shapes of its tensors."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

ATTENTION_EFFICIENCY = 0.5  # of a plain product's speed; a rule of thumb for fused kernels

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


class Work(NamedTuple):
    """What decides the time of some operations."""

    operations: int = 0
    half_flops: float = 0  # in products of 16-bit matrices
    full_flops: float = 0  # and of wider ones
    moved_bytes: float = 0  # read and written by the other operations

    def plus(self, other: "Work") -> "Work":
        """Return the work of both."""
        return Work(*map(operator.add, self, other))


def work_of(
    func: Any, args: Any, kwargs: Any, result: Any, inputs: list[Tensor], outputs: list[Tensor]
) -> Work:
    """Return the work of one call of an operator, whose tensors are `inputs` and `outputs`."""
    name = func.overloadpacket.__name__
    if name in _PRODUCTS:
        flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
    elif name.endswith("grouped_mm"):  # Each row, or each term of a sum, belongs to one expert.
        flops = 2 * args[0].numel() * args[1].shape[-1]
    elif "scaled_dot_product" in name:
        flops = _attention_flops(name, args) / ATTENTION_EFFICIENCY
    else:
        touched = [] if "empty" in name else 2 * outputs if name in _LOOKUPS else inputs + outputs
        return Work(moved_bytes=sum(map(_bytes_of, touched)))
    is_half = inputs[0].dtype in (torch.bfloat16, torch.float16)
    return Work(half_flops=flops) if is_half else Work(full_flops=flops)


def _bytes_of(tensor: Tensor) -> int:
    """An expanded tensor has fewer than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _attention_flops(name: str, args: Any) -> float:
    """Forward has two products, and backward five. A causal kernel skips half of each."""
    is_backward = name.endswith("backward")
    query, key = args[1:3] if is_backward else args[:2]
    is_causal = any(value is True for value in args)
    product = 2 * query.numel() * key.shape[-2]
    return float((5 if is_backward else 2) * product * (0.5 if is_causal else 1))
