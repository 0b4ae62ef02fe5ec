"""A colwise layer that sums its input's gradient while it computes its weight's gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.collectives import start_all_reduce
from lightning_sharded.comm.observe import Observed
from lightning_sharded.parallel.tensor.collectives import (
    CopyToTensorParallel,
    Peers,
    ReduceFromTensorParallel,
)
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight
from lightning_sharded.parallel.tensor.linears.plain import own
from lightning_sharded.tensors.upstream import is_transforming


def can_overlap(weight: SplitWeight, whole: Tensor) -> bool:
    """Whether `copy_and_multiply` applies. A recomputation gets the same answer as its forward."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or weight.peers.size == 1:
        return False
    is_plain = type(whole) is Tensor and whole.layout == torch.strided and not whole.is_nested
    if not (is_plain and whole.requires_grad and whole.is_floating_point()):
        return False
    return weight.kind.is_plain and weight.layer.weight.requires_grad and not is_transforming()


def copy_and_multiply(weight: SplitWeight, whole: Tensor) -> tuple[Tensor, Tensor]:
    """Return this rank's outputs, and the input as `copy_to_peers` gives it, for other layers."""
    # Backward keeps views, as that of `F.linear` does, so that a later `.data = ` changes neither.
    kept = whole if whole.ndim == 2 else whole.view_as(whole)
    operands = [kept, weight.part().t(), own(weight.layer.bias, 0, weight.cut, weight.peers)]
    device = whole.device.type
    # Cast out here, so that autograd keeps no more than it does for `F.linear`.
    if torch.is_autocast_enabled(device) and whole.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        operands = [None if operand is None else operand.to(dtype) for operand in operands]
    results: tuple[Tensor, Tensor] = CopyAndMultiply.apply(whole, *operands, weight.peers)
    return results


class CopyAndMultiply(torch.autograd.Function):
    """`CopyToTensorParallel` and `F.linear` in one.

    `cast` is `whole` in the product's dtype, and `weight` is (inputs, outputs).
    """

    @staticmethod
    @override
    def forward(
        ctx: Any, whole: Tensor, cast: Tensor, weight: Tensor, bias: Tensor | None, peers: Peers
    ) -> tuple[Tensor, Tensor]:
        ctx.peers, ctx.shape, ctx.dtype, ctx.device = peers, whole.shape, whole.dtype, whole.device
        ctx.set_materialize_grads(False)  # A layer whose output goes unused gets no gradient.
        ctx.save_for_backward(cast, weight)
        # Detached, since autograd would forbid an activation in place on a view.
        return F.linear(cast, weight.t(), bias).detach(), whole.view_as(whole)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor | None, from_others: Tensor | None) -> tuple[Any, ...]:
        peers = ctx.peers
        if grad is None:
            total = torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.device)
            total = total if from_others is None else total.add_(from_others)
            return ReduceFromTensorParallel.apply(total, peers), None, None, None, None
        cast, weight = ctx.saved_tensors
        total = grad.matmul(weight.t()).to(ctx.dtype).contiguous()
        work = None
        if torch.is_grad_enabled():  # for a second derivative
            total = total.clone() if from_others is None else total + from_others
            total = ReduceFromTensorParallel.apply(total.contiguous(), peers)
            cast = CopyToTensorParallel.apply(cast, peers)
        else:
            if from_others is not None:
                total.add_(from_others)
            with Observed("reduce", "a split activation", peers.group):
                work = start_all_reduce(total, peers.group)
        rows = grad.reshape(ctx.shape[:-1].numel(), grad.shape[-1])
        of_weight = rows.T @ cast.reshape(len(rows), cast.shape[-1])
        of_bias = rows.sum(0) if ctx.needs_input_grad[3] else None
        if work is not None:
            with Observed("finish reducing", "a split activation", peers.group):
                work.wait()
        return total, None, of_weight.t(), of_bias, None
