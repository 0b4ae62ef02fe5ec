"""`autograd.grad` and `backward(inputs=...)` of a weight, which has two leaves in the graph.

Its layer computes with the working tensor, and any other code with the parameter itself.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_sharded.sharding.gradients.hooks import run_gradient_hooks
from lightning_sharded.sharding.weights.weight import Weight, weight_of
from lightning_sharded.tensors.cuts import gather_parts
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.upstream import as_plain_tensors, tree_leaves, tree_map_only
from lightning_sharded.tensors.whole.functions import set_gradient
from lightning_sharded.tensors.whole.proxies import Proxy

RULES = Rules()


def _edges(inputs: Any) -> tuple[list[Any], list[Weight]]:
    """Edges, since tensors would bring the call back here. Those of working tensors come last."""
    tensors = tree_leaves(inputs)
    if any(isinstance(tensor, Proxy) and not tensor.requires_grad for tensor in tensors):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    weights = [weight for tensor in tensors if (weight := weight_of(tensor)) is not None]
    with as_plain_tensors():
        edges = [get_gradient_edge(t) if isinstance(t, Proxy) else t for t in tensors]
        return edges + [get_gradient_edge(weight.unsharded_param) for weight in weights], weights


def _plain(value: Any) -> Any:
    return tree_map_only(Proxy, Proxy.materialize, value)


@RULES.add("backward")
def _backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs = kwargs.pop("inputs", None)
    return func(*_plain(args), **_plain(kwargs), inputs=inputs and _edges(inputs)[0])


@RULES.add("grad")
def _grad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is not torch.autograd.grad:
        if (owner := weight_of(args[0])) is not None:
            owner.complete_gradient()
        return set_gradient(func, args, kwargs)
    outputs, inputs = args
    edges, weights = _edges(inputs)
    options = _plain(kwargs) | {"allow_unused": True, "materialize_grads": False}
    grads: list[Any] = list(func(_plain(outputs), edges, **options))
    from_layers = iter(grads[len(inputs) :])
    results = []
    for tensor, grad in zip(inputs, grads, strict=False):
        if (weight := weight_of(tensor)) is not None:
            grad = _whole_gradient(weight, grad, next(from_layers))
        if grad is None and kwargs.get("materialize_grads"):
            grad = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        elif grad is None and not kwargs.get("allow_unused"):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        results.append(grad)
    if weights and weights[0].mesh.distinct_batches.size > 1:
        weights[0].sharded_param._sharded_values.access.has_local_gradients = True
    return tuple(results)


def _whole_gradient(weight: Weight, direct: Tensor | None, own: Tensor | None) -> Tensor | None:
    """Of this data-parallel rank's own batch, as under DDP."""
    if own is not None:
        own = own.to(weight.sharded_param.dtype)
        if weight.mesh.context_parallel is not None:
            own = _MeanOverTokenShares.apply(own, weight.mesh.context_parallel.group)
        if weight.mesh.tensor_parallel.size > 1:
            own = _FromPeers.apply(own, weight)
        direct = own if direct is None else direct + own
    return None if direct is None else run_gradient_hooks(weight.sharded_param, direct)


class _MeanOverTokenShares(torch.autograd.Function):
    """Each context-parallel rank finds the gradient of its tokens, times the number of ranks."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        mean = (own / group.size()).contiguous()
        dist.all_reduce(mean, group=group)
        return mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _FromPeers(torch.autograd.Function):
    """The parts of a split weight's gradient side by side, or the mean of a whole weight's."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: Weight) -> Tensor:
        ctx.weight, tp = weight, weight.mesh.tensor_parallel
        if weight.cut is None:
            mean = (own / tp.size).contiguous()
            dist.all_reduce(mean, group=tp.group)
            return mean
        parts_last = weight.cut.dim - len(weight.sharding.shape)  # Batched gradients lead.
        return gather_parts(own, type(weight.cut)(parts_last, weight.cut.sections), tp.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.own_part(grad), None
