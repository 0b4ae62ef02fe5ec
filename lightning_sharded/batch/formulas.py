"""How a scalar follows from means and sums over a batch, in a form that ranks can compare."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

Number = Tensor | float

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "maximum": lambda value, least: value.clamp(min=least),
    "minimum": lambda value, most: value.clamp(max=most),
    **{
        name: getattr(torch, name)
        for name in "abs exp log log10 log1p log2 nan_to_num reciprocal sqrt square".split()
    },
}


class Kind(StrEnum):
    """How the ranks' values of a leaf give the global batch's."""

    MEAN = "mean"  # of a known number of items, by which it is weighted
    OTHER = "other"  # taken for a mean over the samples
    FACTOR = "factor"  # A term with a factor that differs between ranks counts as `OTHER`.
    SUM = "sum"  # It may be of means, so it counts as `OTHER` unless it is part of a ratio.
    TOTAL = "total"  # added up
    TOTAL_UNLESS_EQUAL = "total unless equal"  # If equal, it is of weights and not of the batch.


_SUMS = (Kind.SUM, Kind.TOTAL)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A mean, a sum or another scalar of this rank's batch."""

    kind: Kind
    value: Number
    count: Number = 1.0
    is_torchs_loss: bool = False  # whose gradient is zero if it has no items
    origin: int | None = None  # the place in the program that computed it, if we saw that
    reduced_shape: tuple[int, ...] | None = None
    size = 1

    @property
    def is_sum(self) -> bool:
        """Whether it is a sum."""
        return self.kind in _SUMS


@dataclass(frozen=True, eq=False)
class Operation:
    """One of `FUNCTIONS`, of formulas and constants."""

    name: str
    operands: tuple[Any, ...]
    size: int  # the number of its leaves and operations
    is_sum: bool  # whether it is only sums, but for constants and limits


Formula = Leaf | Operation


def walk(formula: Formula | float) -> Iterator[Formula]:
    """Yield the formula and all its parts."""
    if isinstance(formula, Leaf | Operation):
        yield formula
    for operand in formula.operands if isinstance(formula, Operation) else ():
        yield from walk(operand)


def detached(formula: Any) -> Any:
    """Return the formula with no gradient flowing through it."""
    if isinstance(formula, Operation):
        return replace(formula, operands=tuple(map(detached, formula.operands)))
    has_gradient = isinstance(formula, Leaf) and getattr(formula.value, "requires_grad", False)
    return replace(formula, value=formula.value.detach()) if has_gradient else formula


def is_ratio(formula: Formula) -> bool:
    """Whether it divides sums by sums, as a hand-written mean does."""
    is_division = isinstance(formula, Operation) and formula.name == "div"
    return is_division and all(getattr(each, "is_sum", False) for each in formula.operands)  # type: ignore[union-attr]


class Term(NamedTuple):
    """One summand of a scalar. Ranks that ran the same code have equal terms."""

    # A leaf is its index, a constant is a float, and an operation is its name and its operands.
    template: Any
    kinds: tuple[Kind, ...]  # of the leaves
    coefficient: float
    origins: tuple[int | None, ...]  # of the leaves
    occurrence: int  # among the terms that are otherwise equal

    @property
    def form(self) -> tuple[Any, ...]:
        """What it computes, wherever in the program."""
        return self.template, self.kinds, self.coefficient

    @property
    def is_counted(self) -> bool:
        """Whether a rank that lacks this term is known to have no items for it."""
        return self.coefficient != 0 and any(kind in (Kind.MEAN, Kind.TOTAL) for kind in self.kinds)


def evaluate(template: Any, leaves: Sequence[Tensor]) -> Any:
    """Return a template's value for these values of its leaves."""
    if isinstance(template, tuple):
        name, *operands = template
        return FUNCTIONS[name](*(evaluate(operand, leaves) for operand in operands))
    return leaves[template] if isinstance(template, int) else template


def split_into_terms(formula: Formula) -> tuple[tuple[Term, ...], list[Leaf]]:
    """Return a formula's summands, and the leaves of all of them in order."""
    summands = list(_summands(formula, 1.0))
    # Any scale could be the user's own way to make a mean of it.
    is_total = any(
        getattr(part, "kind", None) is Kind.TOTAL and abs(scale) == 1 for part, scale in summands
    )
    sums = {Kind.SUM: Kind.TOTAL_UNLESS_EQUAL} if is_total else dict.fromkeys(_SUMS, Kind.OTHER)
    terms, leaves, seen = [], [], Counter[Any]()
    for part, coefficient in summands:
        own: list[Leaf] = []
        template = _template(part, own, sums)
        kinds, origins = tuple(each.kind for each in own), tuple(each.origin for each in own)
        key = template, kinds, coefficient, origins
        terms.append(Term(*key, seen[key]))
        seen[key] += 1
        leaves += own
    return tuple(terms), leaves


def _summands(formula: Formula | float, scale: float) -> Iterator[tuple[Formula | float, float]]:
    if not isinstance(formula, Operation):
        if formula != 0:
            yield formula, scale
        return
    first, last = formula.operands[0], formula.operands[-1]
    if formula.name == "add":
        for operand in formula.operands:
            yield from _summands(operand, scale)
    elif formula.name == "sub":
        yield from _summands(first, scale)
        yield from _summands(last, -scale)
    elif formula.name == "neg":
        yield from _summands(first, -scale)
    elif formula.name == "mul" and isinstance(last, float):
        yield from _summands(first, scale * last)
    elif formula.name == "div" and isinstance(last, float) and last != 0:
        yield from _summands(first, scale / last)
    else:
        yield formula, scale


def _template(formula: Formula | float, leaves: list[Leaf], sums: dict[Kind, Kind]) -> Any:
    if isinstance(formula, Leaf):
        leaves.append(
            replace(formula, kind=sums[formula.kind]) if formula.kind in sums else formula
        )
        return len(leaves) - 1
    if not isinstance(formula, Operation):
        return formula
    sums = dict.fromkeys(_SUMS, Kind.TOTAL) if is_ratio(formula) else sums
    return formula.name, *(_template(operand, leaves, sums) for operand in formula.operands)
