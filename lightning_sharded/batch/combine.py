"""One device's value of a scalar, from the ranks' parts of it.

All of it is differentiable, so its derivatives say how much each rank's gradients count.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharded.batch.exchange import FIRST_LEAF, VALUE, Parts
from lightning_sharded.batch.formulas import Kind, Term, evaluate

_UNKNOWN = Term(0, (Kind.OTHER,), 1.0, (None,), 0)


def is_weighted_by_user(groups: Sequence[Parts]) -> bool:
    """Whether the user has scaled the scalar by a count of all ranks' items."""
    descriptions = [parts.description for parts in groups]
    if any(description.uses_synced_count for description in descriptions):
        return True
    # As a plain number, such a count shows only in that the ranks' constants differ.
    follows = any(description.follows_synced_count for description in descriptions)
    return follows and not _have_matching_terms(groups)


def goes_by_terms(groups: Sequence[Parts]) -> bool:
    """Whether we can follow the formulas. If not, the scalar is taken for a mean over samples."""
    has_turns, takes_apart = zip(*(parts.description.loop_signs for parts in groups), strict=True)
    is_loop = all(has_turns) and any(takes_apart)
    return not (is_loop or is_weighted_by_user(groups)) and _have_matching_terms(groups)


def _have_matching_terms(groups: Sequence[Parts]) -> bool:
    """Some ranks may lack a term, as after `if mask.any():`. One must then have all of them."""
    counted = [{term for term in terms if term.is_counted} for terms in _terms_of(groups)]
    return len(counted) == 1 or set().union(*counted) in counted


def _terms_of(groups: Sequence[Parts]) -> list[tuple[Term, ...]]:
    """Terms match by their place in the program, or by their order if all ranks have the same."""
    terms = [parts.description.terms for parts in groups]
    are_alike = len({tuple(term.form for term in own) for own in terms}) == 1
    return terms[:1] * len(terms) if are_alike else terms


def column(groups: Sequence[Parts], index: int) -> Tensor:
    """Return this column of all the parts."""
    return _joined([parts.rows[:, index] for parts in groups])


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def all_equal(values: Tensor) -> Tensor:
    """Return, on the device, whether all the values are the same."""
    return (values == values[0]).all()


class SingleMean(NamedTuple):
    """The usual case, whose derivatives need no autograd."""

    value: Tensor
    counts: Tensor  # of each part
    total: Tensor
    coefficient: float

    def derivative(self, part: int) -> Tensor:
        """Return that by the leaf of the part with this index."""
        return (self.counts[part] / self.total).nan_to_num() * self.coefficient


def single_mean(groups: Sequence[Parts], weights: Tensor) -> SingleMean | None:
    """Return the scalar's value if it is one mean on all ranks, but for a constant factor."""
    terms = groups[0].description.terms
    if len(groups) > 1 or len(terms) != 1 or not goes_by_terms(groups):
        return None
    (term,) = terms
    if term.template != 0 or term.kinds not in ((Kind.MEAN,), (Kind.OTHER,)):
        return None
    values, counts = groups[0].rows[:, FIRST_LEAF:].unbind(1)
    counts = counts if term.kinds == (Kind.MEAN,) else weights
    total = counts.sum()
    value = _weighted_sum(values, counts) / total
    value = value if term.coefficient == 1 else term.coefficient * value
    return SingleMean(value, counts, total, term.coefficient)


def global_value(groups: Sequence[Parts], weights: Tensor) -> Tensor:
    """Return the scalar's value on the global batch.

    Args:
        groups: Its parts.
        weights: How many samples each part has.
    """
    if (mean := single_mean(groups, weights)) is not None:
        return mean.value
    if not goes_by_terms(groups):
        return _mean(column(groups, VALUE), weights)
    holders: dict[Term, list[tuple[Tensor, Tensor]]] = {}
    by_group = weights.split([len(parts.rows) for parts in groups])
    for parts, terms, own in zip(groups, _terms_of(groups), by_group, strict=True):
        start = FIRST_LEAF
        if not terms:  # Its value stands where a leaf's would.
            holders.setdefault(_UNKNOWN, []).append((parts.rows[:, VALUE, None].expand(-1, 2), own))
        for term in terms:
            end = start + 2 * len(term.kinds)
            holders.setdefault(term, []).append((parts.rows[:, start:end], own))
            start = end
    values = []
    for term, found in holders.items():
        leaves, own = (_joined(list(each)) for each in zip(*found, strict=True))
        value = _value_of_term(term, leaves, own)
        if len(found) < len(groups) and not term.is_counted:
            value = value * own.sum() / weights.sum()
        values.append(value if term.coefficient == 1 else term.coefficient * value)
    return sum(values[1:], values[0])


def _value_of_term(term: Term, leaves: Tensor, weights: Tensor) -> Tensor:
    by_part, counts = leaves[:, 0::2].unbind(1), leaves[:, 1::2].detach().unbind(1)
    combined = [_combined(*leaf, weights) for leaf in zip(term.kinds, by_part, counts, strict=True)]
    factors = [own for kind, own in zip(term.kinds, by_part, strict=True) if kind is Kind.FACTOR]
    if not factors:
        return torch.as_tensor(evaluate(term.template, combined), dtype=torch.float64)
    # A factor that differs between the ranks belongs to each one's own batch.
    is_shared = torch.stack([all_equal(factor) for factor in factors]).all()
    chosen = [torch.where(is_shared, one, own) for one, own in zip(combined, by_part, strict=True)]
    return _mean(evaluate(term.template, chosen), weights)


def _combined(kind: Kind, values: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
    if kind is Kind.TOTAL:
        return values.sum()
    if kind is Kind.TOTAL_UNLESS_EQUAL:
        return torch.where(all_equal(values), values.mean(), values.sum())
    return _mean(values, counts if kind is Kind.MEAN else weights)


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return _weighted_sum(values, counts) / counts.sum()


def _weighted_sum(values: Tensor, counts: Tensor) -> Tensor:
    """A part with no items often has NaN for its value."""
    return torch.where(counts != 0, values, 0) @ counts
