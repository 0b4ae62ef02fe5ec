"""What can be computed on the parts of a Split: activations, norms, views and cross-entropy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharded.cuts import Cut
from lightning_sharded.tensor_parallel.collectives import Fork, Join, TakePart
from lightning_sharded.tensor_parallel.split_tensor import (
    RULES,
    Rule,
    Split,
    as_whole,
    stand_for_whole,
)

Arguments = tuple[Any, ...]


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _like(model: Split, part: Tensor, dim: int | None = None) -> Tensor:
    cut = model.cut if dim is None else replace(model.cut, dim=dim)
    return stand_for_whole(part, cut, model.peers, model.is_logits)


def _own_share(operand: Any, model: Split) -> Any:
    """What this rank needs of another operand, with the collective that its gradient needs."""
    if isinstance(operand, Split):
        return operand.part
    if not isinstance(operand, Tensor):
        return operand
    whole = as_whole(operand)
    if whole.ndim >= -model.cut.dim and whole.shape[model.cut.dim] != 1:
        return TakePart.apply(whole, model.cut, model.peers)
    return Fork.apply(whole, model.peers) if whole.requires_grad else whole


@_rule(
    "add sub mul div true_divide rsub __rsub__ __rdiv__ __rtruediv__ pow __pow__ neg square sqrt "
    "rsqrt tanh sigmoid relu gelu silu clamp clone abs exp log erf sin cos leaky_relu elu selu "
    "relu6 mish softplus hardswish hardtanh hardsigmoid"
)
def _elementwise(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    model = next(tensor for tensor in tensors if isinstance(tensor, Split))
    dim = model.cut.dim
    for tensor in tensors:
        if isinstance(tensor, Split) and tensor.cut != model.cut:
            return None
        if tensor.ndim >= -dim and tensor.shape[dim] not in (1, model.shape[dim]):
            return None  # for torch's own error
    own = {key: _own_share(value, model) for key, value in kwargs.items()}
    return _like(model, func(*(_own_share(value, model) for value in args), **own))


@_rule("to type_as float double half bfloat16 contiguous")
def _conversion(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    first, *rest = (value.part if isinstance(value, Split) else value for value in args)
    part = func(first, *rest, **kwargs)
    if not isinstance(args[0], Split):
        return part
    if part.device != first.device:
        return None
    return args[0] if part is first else _like(args[0], part)


@_rule("layer_norm rms_norm")
def _norm(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    normalized = args[1] if len(args) > 1 else kwargs["normalized_shape"]
    if not isinstance(args[0], Split) or len(normalized) >= -args[0].cut.dim:
        return None
    return _elementwise(func, args, kwargs)


@_rule("mean sum")
def _statistic(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    split, given = args[0], dict(zip(("dim", "keepdim"), args[1:], strict=False)) | kwargs
    if given.get("dim") != -1 or not given.get("keepdim") or split.cut.dim == -1:
        return None
    return _like(split, func(split.part, *args[1:], **kwargs))


@_rule("dropout")
def _dropout(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    if func is not F.dropout:
        return None
    split: Split = args[0]
    if not (kwargs["training"] and kwargs["p"]):
        return split
    # All peers draw the whole mask, so that their generators stay equal.
    mask = func(torch.ones(split.shape, dtype=split.dtype, device=split.device), **kwargs)
    return _like(split, split.part * _own_share(mask, split))


def _view(func: Any, args: Arguments, kwargs: dict[str, Any], part: Tensor, dim: int) -> Tensor:
    base, rest = args[0], args[1:]
    return _as_view(_like(base, part, dim), base, lambda whole: func(whole, *rest, **kwargs))


def _as_view(view: Tensor, base: Split, take: Callable[[Tensor], Tensor]) -> Tensor:
    if isinstance(view, Split):
        view.origin = base, torch.set_grad_enabled(torch.is_grad_enabled())(take)
    return view


@_rule("chunk split")
def _sections(func: Any, args: Arguments, kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
    split, rest = args[0], args[1:]
    cut, peers = split.cut, split.peers
    shapes = [t.shape for t in func(torch.empty(split.shape, device="meta"), *rest, **kwargs)]
    if cut.dim != -1 or shapes != [(*split.shape[:-1], size) for size in cut.sections]:
        return None
    parts = split.part.split([length for _, length in cut.spans(peers.rank, peers.size)], -1)
    return tuple(
        _as_view(
            stand_for_whole(part, Cut(-1, (cut.sections[i],)), peers),
            split,
            lambda whole, i=i: func(whole, *rest, **kwargs)[i],  # type: ignore[misc]
        )
        for i, part in enumerate(parts)
    )


@_rule("view reshape flatten squeeze unsqueeze")
def _reshape(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    split: Split = args[0]
    result = func(torch.empty(split.shape, dtype=split.dtype, device="meta"), *args[1:], **kwargs)
    dim = split.cut.dim
    if result.shape[dim:] != split.shape[dim:] or result.dtype != split.dtype:
        return None
    part = split.part.reshape(*result.shape[:dim], *split.part.shape[dim:])
    return _view(func, args, kwargs, part, dim)


@_rule("transpose permute")
def _reorder(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    split: Split = args[0]
    sizes = [1] * split.ndim
    sizes[split.cut.dim] = 2
    dim = func(torch.empty(sizes, device="meta"), *args[1:], **kwargs).shape.index(2) - split.ndim
    return _view(func, args, kwargs, func(split.part, *args[1:], **kwargs), dim)


@_rule("__getitem__")
def _index(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    split, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    if not isinstance(split, Split) or split.cut.dim != -1:
        return None
    if any(isinstance(item, Split | list) or item is None for item in index):
        return None
    used = sum(i.ndim if getattr(i, "dtype", None) == torch.bool else 1 for i in index)
    reaches_last = used >= split.ndim or any(item is Ellipsis for item in index)
    if reaches_last and not (isinstance(index[-1], slice) and index[-1] == slice(None)):
        return None
    if any(isinstance(item, Tensor) for item in index):  # That makes a copy.
        return _like(split, split.part[index])
    return _view(func, args, kwargs, split.part[index], -1)


@_rule("cross_entropy")
def _cross_entropy(func: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor | None:
    """In one all-reduce of a few numbers for each token."""
    logits, target = args
    options = {key: kwargs[key] for key in ("weight", "size_average", "reduce")}
    if not isinstance(logits, Split) or any(value is not None for value in options.values()):
        return None
    fits = logits.ndim > 1 and target.shape == (len(logits), *logits.shape[2:])
    if not fits or target.dtype != torch.long or logits.cut.dim != 1 - logits.ndim:
        return None
    if kwargs["reduction"] not in ("none", "sum", "mean"):
        return None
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
    peers.meet("a cross-entropy of split logits", even_in_step=True)
    joined = Join.apply(torch.stack([wanted, *normalizers]), peers)
    loss: Tensor = (joined[1:].logsumexp(0) - joined[0]).masked_fill(~counted, 0)
    if kwargs["reduction"] != "none":
        loss = loss.sum() / (counted.sum() if kwargs["reduction"] == "mean" else 1)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)
