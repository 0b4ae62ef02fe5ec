"""The collectives between split layers, each with its mirror image in backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(tensor, group=group)
    return tensor


def _own_columns(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.chunk(group.size(), dim=-1)[group.rank()].contiguous()


def _all_columns(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return torch.cat(parts, dim=-1)


class Fork(torch.autograd.Function):
    """A whole activation goes into split layers: each rank finds a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Join.apply(grad.clone(memory_format=torch.contiguous_format), ctx.group), None


class Join(torch.autograd.Function):
    """Partial sums become the whole activation, in place."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        ctx.mark_dirty(partial)
        return _all_reduce(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Fork leaves the values alone, and makes a second derivative right.
        return (Fork.apply(grad, ctx.group) if grad.requires_grad else grad), None


class GatherColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_columns(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return TakeColumns.apply(grad, ctx.group), None


class TakeColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _own_columns(whole, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return GatherColumns.apply(grad, ctx.group), None
