"""Summing the gradient of a block's input while the last weight gradient is being computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharded.gloo import start_all_reduce
from lightning_sharded.tensor_parallel.collectives import Fork, Join, Peers


def can_overlap(whole: Tensor, weight: Tensor, peers: Peers) -> bool:
    """Whether `ForkAndMultiply` applies to this input of a colwise layer."""
    if not peers.overlaps or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    is_plain = type(whole) is Tensor and whole.layout == torch.strided and not whole.is_nested
    is_real = whole.is_floating_point() and weight.numel() > 0
    return is_plain and is_real and whole.requires_grad and weight.requires_grad


class ForkAndMultiply(torch.autograd.Function):
    """`Fork`, and the first colwise layer to read its result, which is the last in backward.

    It returns the input for the other layers, and this layer's output. It takes the weight
    transposed, since a view stays a plain tensor whatever the engine does to the parameter.
    """

    @staticmethod
    def forward(
        ctx: Any, whole: Tensor, transposed: Tensor, bias: Tensor | None, peers: Peers
    ) -> tuple[Tensor, Tensor]:
        ctx.peers, ctx.input_dtype = peers, whole.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(whole, transposed)
        # Detached, since autograd forbids writes to a view that a Function returns.
        return whole.view_as(whole), F.linear(whole, transposed.T, bias).detach()

    @staticmethod
    def backward(ctx: Any, of_others: Tensor | None, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            total = of_others if of_others is None else _summed(of_others.clone(), ctx.peers)
            return total, None, None, None
        whole, transposed = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        # Under autocast the product ran in the gradient's dtype.
        total = (rows @ transposed.T.to(grad.dtype)).view(whole.shape).to(ctx.input_dtype)
        if of_others is not None:
            total += of_others
        transfer = None
        if torch.is_grad_enabled():  # for a second derivative
            total, whole = _summed(total.clone(), ctx.peers), Fork.apply(whole, ctx.peers)
        else:
            transfer = start_all_reduce(total, ctx.peers.group)
        of_weight = rows.T @ whole.reshape(-1, whole.shape[-1]).to(grad.dtype)
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if transfer is not None:
            transfer.wait()
        return total, of_weight.T, of_bias, None


def _summed(own: Tensor, peers: Peers) -> Tensor:
    total: Tensor = Join.apply(own.contiguous(), peers)
    return total
