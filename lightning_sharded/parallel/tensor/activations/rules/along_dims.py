"""Operations that work along dimensions that they name, where none of those is the split one."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.rules.common import (
    Arguments,
    Options,
    all_fit,
    argument,
    fits,
    from_end,
    is_even,
    like,
    moved,
    own_share,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.rules import Rules

RULES = Rules()
# Where `dim` stands among the positional arguments, if not second.
_DIM_POSITIONS = {"norm": 2, "linalg_norm": 2, "linalg_vector_norm": 2, "normalize": 2, "roll": 2}


def _only_first_is_split(args: Arguments, kwargs: Options) -> bool:
    others = (*args[1:], *kwargs.values())
    return isinstance(args[0], SplitTensor) and not any(
        isinstance(other, SplitTensor) for other in others
    )


def _other_dims(split: SplitTensor, dims: Any) -> list[int] | None:
    """Counted from the end. None unless there are some, and the split one is not among them."""
    dims = [dims] if type(dims) is int else dims
    if not isinstance(dims, list | tuple) or not dims or not all(type(d) is int for d in dims):
        return None
    counted = [from_end(dim, split.ndim) for dim in dims]
    return None if split.cut.dim in counted else counted


@RULES.add(
    "softmax log_softmax cumsum normalize roll flip sum mean amax amin logsumexp var std norm "
    "linalg_norm linalg_vector_norm index_select argmax argmin"
)
def _along(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if not _only_first_is_split(args, kwargs):
        return None
    split, name = args[0], func.__name__
    dims = argument(
        args, kwargs, _DIM_POSITIONS.get(name, 1), "dims" if "dims" in kwargs else "dim"
    )
    if name == "flip" and type(dims) is int:
        dims = args[1:] or dims
    if (counted := _other_dims(split, dims)) is None:
        return None
    part = func(split.part, *args[1:], **kwargs)
    dropped_after = sum(dim > split.cut.dim for dim in counted) if part.ndim < split.ndim else 0
    return like(split, part, moved(split.cut, split.cut.dim + dropped_after))


@RULES.add("max min topk sort")
def _values_and_indices(func: Any, args: Arguments, kwargs: Options) -> Any:
    if not _only_first_is_split(args, kwargs):
        return None
    split, name = args[0], func.__name__
    default = -1 if name in ("topk", "sort") else None
    dim = argument(args, kwargs, 2 if name == "topk" else 1, "dim", default)
    if type(dim) is not int or (counted := _other_dims(split, dim)) is None:
        return None
    parts = func(split.part, *args[1:], **kwargs)
    is_dropped = parts[0].ndim < split.ndim and counted[0] > split.cut.dim
    cut = moved(split.cut, split.cut.dim + is_dropped)
    return type(parts)([like(split, part, cut) for part in parts])


@RULES.add("gather")
def _gather(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split, dim = args[0], argument(args, kwargs, 1, "dim")
    index = argument(args, kwargs, 2, "index")
    if not isinstance(split, SplitTensor) or _other_dims(split, dim) is None:
        return None
    cut = split.cut
    if index.ndim != split.ndim or index.shape[cut.dim] != split.shape[cut.dim]:
        return None
    if not fits(index, cut) or kwargs.get("sparse_grad"):
        return None
    return like(split, split.part.gather(dim, own_share(index, cut, split.peers)))


@RULES.add("cat concat concatenate stack")
def _join(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    tensors, dim = args[0], argument(args, kwargs, 1, "dim", 0)
    model = next(tensor for tensor in tensors if type(tensor) is SplitTensor)
    cut, peers, stacks = model.cut, model.peers, func.__name__ == "stack"
    if not stacks:  # torch skips these, and a new cache often starts as one.
        tensors = [tensor for tensor in tensors if tensor.shape != (0,)]
    if type(dim) is not int or {tensor.ndim for tensor in tensors} != {model.ndim}:
        return None
    dim = from_end(dim, model.ndim + stacks)
    if not stacks and dim == cut.dim:
        if not all(isinstance(tensor, SplitTensor) and tensor.cut.dim == dim for tensor in tensors):
            return None
        sections = tuple(section for tensor in tensors for section in tensor.cut.sections)
        return like(model, func([tensor.part for tensor in tensors], dim), Cut(dim, sections))
    if not all_fit(tensors, cut) or any(
        t.shape[cut.dim] != tensors[0].shape[cut.dim] for t in tensors
    ):
        return None
    part = func([own_share(tensor, cut, peers) for tensor in tensors], dim)
    return like(model, part, moved(cut, cut.dim - (stacks and dim >= cut.dim)))


@RULES.add("repeat_interleave")
def _repeat_each(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split, repeats = args[0], argument(args, kwargs, 1, "repeats")
    dim = argument(args, kwargs, 2, "dim")
    if not (isinstance(split, SplitTensor) and type(repeats) is type(dim) is int and repeats > 0):
        return None
    cut = split.cut
    if from_end(dim, split.ndim) == cut.dim:
        if not is_even(cut, split.peers):
            return None
        cut = Cut(cut.dim, tuple(section * repeats for section in cut.sections))
    return like(split, torch.repeat_interleave(split.part, repeats, dim), cut)


@RULES.add("tril triu")
def _triangle(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if not _only_first_is_split(args, kwargs) or args[0].cut.dim > -3:
        return None
    return like(args[0], func(args[0].part, *args[1:], **kwargs))


@RULES.add("pad")
def _pad(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    padded_dims = len(argument(args, kwargs, 1, "pad")) // 2
    if not _only_first_is_split(args, kwargs) or padded_dims >= -args[0].cut.dim:
        return None
    return like(args[0], func(args[0].part, *args[1:], **kwargs))
