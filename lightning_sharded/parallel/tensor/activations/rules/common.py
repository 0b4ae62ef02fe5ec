"""What the rules share."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.split_tensor import (
    SplitTensor,
    make_split,
)
from lightning_sharded.parallel.tensor.collectives import (
    CopyOperand,
    Peers,
    ScaleGradientOfView,
    ScatterOperand,
)
from lightning_sharded.tensors.activation import Origin
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized

Arguments = tuple[Any, ...]
Options = dict[str, Any]
AVERAGED_BY = "averaged_by"  # On a traced weight, the numbers of the peers for which it is.


def like(model: SplitTensor, part: Tensor, cut: Cut | None = None) -> Tensor:
    """Return a new SplitTensor around `part`. By default it is cut as `model` is."""
    return make_split(part, cut or model.cut, model.peers)


def view_like(
    func: Any, args: Arguments, kwargs: Options, part: Tensor, cut: Cut, position: int | None = None
) -> Tensor:
    """Return the result of `func(*args, **kwargs)`, which aliases `args[0]`."""
    base = args[0]
    origin = Origin(base, func, args[1:], kwargs, position, torch.is_grad_enabled())
    view: Tensor = base.view_from(origin, part, cut)
    return view


def moved(cut: Cut, dim: int) -> Cut:
    """Return the same cut along another dimension."""
    return cut if dim == cut.dim else cut_of(dim, cut.sections)


_cached_cut = functools.lru_cache(maxsize=1024)(Cut)


def cut_of(dim: int, sections: tuple[int, ...]) -> Cut:
    """Return the cut. Equal ones are mostly one object, which is quick to compare."""
    try:
        return _cached_cut(dim, sections)
    except TypeError:  # The compiler's sizes cannot be hashed.
        return Cut(dim, sections)


def argument(
    args: Arguments, kwargs: Options, position: int, name: str, default: Any = None
) -> Any:
    """Return an argument of a call, whether it was given by position or by name."""
    if name == "dim" and "axis" in kwargs:  # torch takes NumPy's name too.
        return kwargs["axis"]
    return args[position] if len(args) > position else kwargs.get(name, default)


def from_end(dim: int, ndim: int) -> int:
    """Return the dimension as a negative index."""
    return dim - ndim if dim >= 0 else dim


def is_even(cut: Cut, peers: Peers) -> bool:
    """Whether all peers get equal parts of each section."""
    return all(section % peers.size == 0 for section in cut.sections)


def has_one_layout(split: SplitTensor) -> bool:
    """Whether the part is contiguous on all ranks or on none. A length of one counts as either."""
    cut, size = split.cut, split.peers.size
    if cut.sections[0] >= 2 * size and cut.sections[0] % size == 0:
        return True
    return cut.length(size - 1, size) > 1 or cut.length(0, size) == 1


def fits(operand: Any, cut: Cut) -> bool:
    """Whether an operand is cut in this way, or broadcasts against a tensor that is."""
    if type(operand) is SplitTensor:
        return operand.cut is cut or operand.cut == cut
    if not isinstance(operand, Tensor) or operand.ndim < -cut.dim:
        return True
    return operand.shape[cut.dim] in (1, sum(cut.sections))


def all_fit(operands: Iterable[Any], cut: Cut) -> bool:
    """Whether each of the operands `fits` the cut."""
    return all(map(fits, operands, itertools.repeat(cut)))


def own_share(operand: Any, cut: Cut, peers: Peers) -> Any:
    """Return what this rank needs of an operand that `fits`. Backward completes its gradient."""
    if type(operand) is SplitTensor:
        return operand.part
    if not isinstance(operand, Tensor):
        return operand
    whole = materialized(operand)
    if whole.ndim < -cut.dim or whole.shape[cut.dim] == 1:
        return shared(whole, peers)
    if whole.requires_grad and torch.is_grad_enabled():
        return ScatterOperand.apply(whole, cut, peers)
    return cut.part(whole, peers.rank, peers.size)


def shared(operand: Tensor, peers: Peers) -> Tensor:
    """Return an operand that every rank uses whole, with its gradient summed over the ranks."""
    if not (operand.requires_grad and torch.is_grad_enabled()):
        return operand
    result: Tensor
    if peers.is_averaged(operand) or peers.number in vars(operand).get(AVERAGED_BY, ()):
        # That mean is then a sum for this use, and nothing is sent.
        result = ScaleGradientOfView.apply(operand, peers.size)
    else:
        result = CopyOperand.apply(operand, peers)
    return result
