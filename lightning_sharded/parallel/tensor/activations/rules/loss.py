"""Cross-entropy of logits that are split by vocabulary or by token."""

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
    if logits.cut.dim != 1 - logits.ndim:
        return _of_own_tokens(func, logits, target, kwargs)
    return _of_own_classes(logits, target, kwargs) if len(logits.cut.sections) == 1 else None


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


def _of_own_classes(logits: SplitTensor, target: Tensor, kwargs: Options) -> Tensor:
    """In one all-reduce of a few numbers for each token."""
    peers, classes = logits.peers, logits.shape[1]
    ((start, length),) = logits.cut.spans(peers.rank, peers.size)
    part = logits.part.to(torch.promote_types(logits.dtype, torch.float32))
    counted, index = target != kwargs["ignore_index"], target - start
    # A class outside the whole vocabulary stays in, so that it fails as it does on one device.
    elsewhere = ((index < 0) | (index >= length)) & (target >= 0) & (target < classes) | ~counted
    picked = part.gather(1, index.masked_fill(elsewhere, 0).unsqueeze(1)).squeeze(1)
    wanted, smoothing = picked.masked_fill(elsewhere, 0), kwargs["label_smoothing"]
    if smoothing:
        wanted = (1 - smoothing) * wanted + smoothing / classes * part.sum(1)
    normalizers = [torch.zeros_like(wanted)] * peers.size
    normalizers[peers.rank] = part.logsumexp(1)
    peers.barrier(Label.SPLIT_LOSS, even_in_step=True)
    joined = ReduceFromTensorParallel.apply(torch.stack([wanted, *normalizers]), peers)
    loss: Tensor = (joined[1:].logsumexp(0) - joined[0]).masked_fill(~counted, 0)
    if kwargs["reduction"] != "none":
        loss = loss.sum() / (counted.sum() if kwargs["reduction"] == "mean" else 1)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)
