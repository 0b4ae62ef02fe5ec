"""Views: new shapes, new orders of dimensions, and slices."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.rules.common import (
    Arguments,
    Options,
    argument,
    cut_of,
    fits,
    from_end,
    has_one_layout,
    like,
    moved,
    own_share,
    view_like,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SEQUENCE, SplitTensor
from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.upstream import is_view

RULES = Rules()
_INTEGER = (int, torch.SymInt)
_INTEGER_TYPES = frozenset(_INTEGER)


def _sizes(args: Arguments, kwargs: Options) -> list[int] | None:
    """Of a call such as `x.view(2, 3)` or `x.view((2, 3))`."""
    given = (*args[1:], *kwargs.values())
    sizes = given[0] if len(given) == 1 and isinstance(given[0], SEQUENCE) else given
    is_plain = type(args[0]) is SplitTensor and _INTEGER_TYPES.issuperset(map(type, sizes))
    return list(sizes) if is_plain and sizes else None


@RULES.add("view reshape")
def _view(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if (shape := _sizes(args, kwargs)) is None or not (count := args[0].numel()):
        return None
    if -1 in shape and 0 not in shape:
        shape[shape.index(-1)] = count // -math.prod(shape)
    if math.prod(shape) != count or min(shape) < 1:
        return None  # for torch's own error
    return _reshaped(Tensor.reshape, (args[0], tuple(shape)), {}, shape)


@RULES.add("view_as reshape_as")
def _view_as(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    plain = Tensor.view if func.__name__ == "view_as" else Tensor.reshape
    shape = argument(args, kwargs, 1, "other").shape
    return (
        _view(plain, (args[0], shape), {})
        if isinstance(args[0], SplitTensor)
        else plain(args[0], shape)
    )


@RULES.add("flatten unflatten squeeze unsqueeze")
def _other_reshape(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    whole = torch.empty(args[0].shape, device="meta")
    shape = list(func(whole, *args[1:], **kwargs).shape)
    return _reshaped(func, args, kwargs, shape) if whole.numel() else None


def _reshaped(func: Any, args: Arguments, kwargs: Options, shape: list[int]) -> Tensor | None:
    split: SplitTensor = args[0]
    # The compiler's sizes cannot be hashed.
    plan = _plan_reshape if type(split.part) is not Tensor else _cached_plan
    found = plan(split.shape, split.cut, tuple(shape), split.peers.rank, split.peers.size)
    if found is None or not has_one_layout(split):
        return None
    cut, length = found
    must_copy = split.has_gaps and not _can_view(split.on_meta(), shape)
    shape[cut.dim] = length
    if must_copy:  # On all ranks, though only the last one's part needs it.
        return like(split, split.part.clone(memory_format=torch.contiguous_format).view(shape), cut)
    part = split.part.reshape(shape)
    is_alias = _is_alias(part, split.part)
    return view_like(func, args, kwargs, part, cut) if is_alias else like(split, part, cut)


def _is_alias(reshaped: Tensor, source: Tensor) -> bool:
    if isinstance(reshaped, LazyActivation):
        return reshaped is source or reshaped.origin is not None
    # Under inference mode, torch keeps no record of views.
    return (
        reshaped.data_ptr() == source.data_ptr() if reshaped.is_inference() else is_view(reshaped)
    )


def _can_view(whole: Tensor, shape: list[int]) -> bool:
    try:
        whole.view(shape)
    except RuntimeError:
        return False
    return True


def _plan_reshape(
    old: Sequence[int], cut: Cut, new: Sequence[int], rank: int, ranks: int
) -> tuple[Cut, int] | None:
    """The result's cut, and this rank's length along it."""
    after = _cut_after_reshape(old, cut, new, ranks)
    return None if after is None else (after, after.length(rank, ranks))


_cached_plan = functools.lru_cache(maxsize=1024)(_plan_reshape)


def _cut_after_reshape(old: Sequence[int], cut: Cut, new: Sequence[int], ranks: int) -> Cut | None:
    """In memory order, a rank has its chunk of each of some runs of elements, which repeat."""
    if tuple(old[cut.dim :]) == tuple(new[cut.dim :]):
        return cut
    is_uneven = any(section % ranks for section in cut.sections)
    step = math.prod(old[len(old) + cut.dim + 1 :])
    are_equal = all(section == cut.sections[0] for section in cut.sections[1:])
    sections = cut.sections[:1] if are_equal else cut.sections
    runs, inner = [section * step for section in sections], 1
    for dim in range(-1, -len(new) - 1, -1):
        repeats, rest = new[dim] * inner // sum(runs), new[dim] * inner % sum(runs)
        if repeats and not rest:
            # Uneven chunks stay the same only where one index spans the same elements as before.
            if inner != step if is_uneven else any(run % (inner * ranks) for run in runs):
                return None
            return cut_of(dim, tuple(run // inner for run in runs) * int(repeats))
        inner *= new[dim]
    return None


@RULES.add("transpose swapaxes swapdims")
def _transpose(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if kwargs or len(args) != 3:
        return _reorder(func, args, kwargs)
    split: SplitTensor = args[0]
    part = split.part.transpose(args[1], args[2])
    cut, ndim = split.cut, part.ndim
    first, second = from_end(args[1], ndim), from_end(args[2], ndim)
    if cut.dim in (first, second):
        cut = cut_of(first + second - cut.dim, cut.sections)
    return view_like(func, args, kwargs, part, cut)


@RULES.add("permute movedim moveaxis t T mT")
def _reorder(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split: SplitTensor = args[0]
    sizes = [1] * split.ndim
    sizes[split.cut.dim] = 2
    marked = func(torch.empty(sizes, device="meta"), *args[1:], **kwargs)
    cut = moved(split.cut, marked.shape.index(2) - split.ndim)
    return view_like(func, args, kwargs, func(split.part, *args[1:], **kwargs), cut)


@RULES.add("view_as_complex view_as_real")
def _pairs(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split: SplitTensor = args[0]
    dim = split.cut.dim + (1 if func.__name__ == "view_as_complex" else -1)
    return view_like(func, args, kwargs, func(split.part), moved(split.cut, dim)) if dim else None


@RULES.add("expand repeat")
def _expand(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if (sizes := _sizes(args, kwargs)) is None or len(sizes) < args[0].ndim:
        return None
    split: SplitTensor = args[0]
    dim = split.cut.dim
    if func.__name__ == "repeat":
        return like(split, split.part.repeat(sizes)) if sizes[dim] == 1 else None
    if sizes[dim] not in (-1, split.shape[dim]):
        return None
    sizes[dim] = -1
    return view_like(func, args, kwargs, split.part.expand(sizes), split.cut)


def _whole_sections(split: SplitTensor, start: int, stop: int) -> tuple[Tensor, Cut] | None:
    """The part and the cut of a range of the split dimension, if it cuts no section."""
    cut, peers = split.cut, split.peers
    bounds = [0, *accumulate(cut.sections)]
    if start >= stop or start not in bounds or stop not in bounds:
        return None
    first, last = bounds.index(start), bounds.index(stop)
    own = [0, *accumulate(length for _, length in cut.spans(peers.rank, peers.size))]
    part = split.part.narrow(cut.dim, own[first], own[last] - own[first])
    return part, cut_of(cut.dim, cut.sections[first:last])


def _all_but_the_end(split: SplitTensor, start: int, stop: int) -> tuple[Tensor, Cut] | None:
    """As `_whole_sections`, for a range that only the last rank loses by, as `logits[:, :-1]`."""
    cut, peers = split.cut, split.peers
    if start or stop < 1 or len(cut.sections) > 1:
        return None
    shorter = cut_of(cut.dim, (stop,))
    if shorter.length(0, peers.size) != cut.length(0, peers.size):
        return None
    if shorter.length(peers.size - 1, peers.size) < 2:  # See `has_one_layout`.
        return None
    return split.part.narrow(cut.dim, 0, shorter.length(peers.rank, peers.size)), shorter


@RULES.add("chunk split split_with_sizes unbind")
def _pieces(func: Any, args: Arguments, kwargs: Options) -> tuple[Tensor, ...] | None:
    split, unbinds = args[0], func.__name__ == "unbind"
    if not isinstance(split, SplitTensor):
        return None
    cut, dim = (
        split.cut,
        from_end(argument(args, kwargs, 1 if unbinds else 2, "dim", 0), split.ndim),
    )
    pieces: list[Any]
    if dim != cut.dim:
        cut = moved(cut, cut.dim + (unbinds and dim > cut.dim))
        pieces = [(part, cut) for part in func(split.part, *args[1:], **kwargs)]
    elif unbinds:
        return None
    else:
        wholes = func(torch.empty(split.shape, device="meta"), *args[1:], **kwargs)
        stops = list(accumulate(whole.shape[dim] for whole in wholes))
        pieces = [_whole_sections(split, *span) for span in zip([0, *stops], stops, strict=False)]
        if any(piece is None for piece in pieces):
            return None
    return tuple(
        view_like(func, args, kwargs, part, cut, i) for i, (part, cut) in enumerate(pieces)
    )


@RULES.add("narrow select")
def _narrow(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split = args[0]
    if kwargs or not all(type(number) is int for number in args[1:]):
        return None
    if (dim := from_end(args[1], split.ndim)) != split.cut.dim:
        cut = moved(split.cut, split.cut.dim + (func.__name__ == "select" and dim > split.cut.dim))
        return view_like(func, args, kwargs, func(split.part, *args[1:]), cut)
    piece = _whole_sections(split, args[2], args[2] + args[3]) if len(args) == 4 else None
    return None if piece is None else view_like(func, args, kwargs, *piece)


def _indexed(split: Any, index: Any) -> tuple[Tensor, tuple[Any, ...], Cut] | None:
    """For `split[index]`: what to index on this rank, with which index, and the result's cut."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(split, SplitTensor) or not all(map(_is_known_index, items)):
        return None
    rest = [slice(None)] * (split.ndim - sum(map(_dims_indexed, items)))
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        return None
    start = ellipses[0] if ellipses else len(items)
    items[start : start + 1] = rest
    dim, dims_after = 0, 0
    for position in reversed(range(len(items))):
        item = items[position]
        dim -= _dims_indexed(item)
        if isinstance(item, Tensor):  # It may move the dimensions that it indexes to the front.
            return None
        if dim == split.cut.dim and item is not None:
            break
        dims_after += not isinstance(item, _INTEGER)
    if not isinstance(item, slice) or item.step not in (None, 1):
        return None
    piece: Any = split.part, split.cut
    if item != slice(None):
        bounds = item.indices(split.shape[dim])[:2]
        piece = _whole_sections(split, *bounds) or _all_but_the_end(split, *bounds)
    items[position] = slice(None)
    return piece and (piece[0], tuple(items), moved(piece[1], -1 - dims_after))


def _is_known_index(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not isinstance(item, SplitTensor) and item.ndim > 0 and item.dtype != torch.uint8
    if isinstance(item, slice):
        return not any(isinstance(end, Tensor) for end in (item.start, item.stop, item.step))
    return item is None or item is Ellipsis or type(item) in _INTEGER


def _dims_indexed(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


@RULES.add("__getitem__")
def _get(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if (found := _indexed(*args)) is None:
        return None
    source, index, cut = found
    if any(isinstance(item, Tensor) for item in index):  # That makes a copy.
        return like(args[0], source[index], cut)
    view, sections = view_like(func, args, kwargs, source[index], cut), args[0].cut.sections
    if isinstance(view, SplitTensor) and len(sections) == 1 and cut.sections != sections:
        view.has_gaps = True
    return view


@RULES.add("__setitem__")
def _set(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split, index, value = args
    if (found := _indexed(split, index)) is None or not split.is_unbuilt():
        return None
    target, index, cut = found
    if not (isinstance(value, Tensor | int | float) and fits(value, cut)):
        return None
    target[index] = own_share(value, cut, split.peers)
    split.follow_write()
    return split
