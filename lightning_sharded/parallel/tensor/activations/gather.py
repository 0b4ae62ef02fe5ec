"""Gathering a split activation, so that the gradient of each of its views reaches that view's part.

The whole tensor of a view is a real view of the gathered tensor, so that writes work. Left alone,
its gradient would bypass the view's part, where hooks and `autograd.grad` look for it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScatterToTensorParallel,
)
from lightning_sharded.tensors.cuts import Cut


def divert_gradient(view: Tensor, to: list[Tensor]) -> None:
    """In backward, put the view's gradient in the list, and pass zeros to its base."""
    assert view.grad_fn is not None
    view.grad_fn.register_prehook(partial(_divert, to, view.output_nr))


def _divert(to: list[Tensor], position: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if grads[position] is None:
        return None
    to[:] = [grads[position]]
    return (*grads[:position], torch.zeros_like(to[0]), *grads[position + 1 :])


class GatherInOrder(GatherFromTensorParallel):
    """With its dimensions in memory as the part has them, so that `view` works where it would.

    It also takes the parts of the tensor's views, and hands each the gradient in its list.
    `routes` has that list and the cut of each.
    """

    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers, routes: Any, *_: Tensor) -> Tensor:  # type: ignore[override]
        ctx.routes = routes
        whole = GatherFromTensorParallel.forward(ctx, part, cut, peers)
        if part.is_contiguous():
            return whole
        order = part.dim_order()
        ordered = torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device)
        return ordered.copy_(whole)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        of_views = [
            ScatterToTensorParallel.apply(diverted.pop(), cut, ctx.peers) if diverted else None
            for diverted, cut in ctx.routes
        ]
        return *GatherFromTensorParallel.backward(ctx, grad), None, *of_views
