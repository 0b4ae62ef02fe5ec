"""Cross-entropy of logits that are split by token."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.parallel.tensor.activations.rules.common import (
    Arguments,
    Options,
    like,
    moved,
    own_share,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.collectives import ReduceFromTensorParallel
from lightning_sharded.tensors.rules import Rules

RULES = Rules()


@RULES.add("cross_entropy")
def _cross_entropy(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    logits, target = args
    options = {key: kwargs[key] for key in ("weight", "size_average", "reduce")}
    if not isinstance(logits, SplitTensor) or any(value is not None for value in options.values()):
        return None
    fits = logits.ndim > 1 and target.shape == (len(logits), *logits.shape[2:])
    if not fits or target.dtype != torch.long or type(target) is not Tensor:
        return None
    if is_traced(logits.part) or kwargs["reduction"] not in ("none", "sum", "mean"):
        return None
    is_by_token = logits.cut.dim != 1 - logits.ndim
    return _of_own_tokens(func, logits, target, kwargs) if is_by_token else None


def _of_own_tokens(func: Any, logits: SplitTensor, target: Tensor, kwargs: Options) -> Tensor:
    """In one all-reduce of one number."""
    peers, dim = logits.peers, logits.cut.dim
    cut = moved(logits.cut, dim + (dim == -logits.ndim))
    losses = func(logits.part, own_share(target, cut, peers), **kwargs | {"reduction": "none"})
    if kwargs["reduction"] == "none":
        return like(logits, losses, cut)
    peers.barrier(Label.SPLIT_LOSS)
    wide = torch.promote_types(losses.dtype, torch.float32)
    total: Tensor = ReduceFromTensorParallel.apply(losses.sum(dtype=wide), peers)
    if kwargs["reduction"] == "mean":
        total = total / (target != kwargs["ignore_index"]).sum()
    return total.to(losses.dtype)
