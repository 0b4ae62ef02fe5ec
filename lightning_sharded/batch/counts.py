"""The number of items that a mean has, and what a mean of none must do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.batch.formulas import Formula, Kind, Leaf, Number, Operation, is_ratio, walk
from lightning_sharded.batch.loss_weights import IGNORED_LABEL
from lightning_sharded.tensors.lazy import materialized

# Which argument holds the labels, for the losses that may ignore some.
_LABELS_OF_LOSS = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_BY_ELEMENT = (
    "binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss hinge_embedding_loss "
    "huber_loss kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss "
    "soft_margin_loss"
).split()
_BY_ROW = (
    "cosine_embedding_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss "
    "triplet_margin_loss triplet_margin_with_distance_loss"
).split()
LOSSES = frozenset([*_LABELS_OF_LOSS, *_BY_ELEMENT, *_BY_ROW, "ctc_loss"])
"""The names of torch's loss functions."""


def count_of_loss(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Number:
    """Return what one of `LOSSES` divides by, or a fixed multiple of that."""
    if name == "ctc_loss":  # The time comes first.
        return int(args[0].size(1)) if args[0].ndim == 3 else 1
    labels = args[_LABELS_OF_LOSS[name]] if name in _LABELS_OF_LOSS else None
    if labels is None or labels.is_floating_point():
        return int(args[0].numel())
    return count_labels(materialized(labels), options)


def count_labels(labels: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the sum of the class weights of the labels that a loss with these options counts."""
    ignored = options["ignore_index"]
    is_counted = labels != (IGNORED_LABEL if ignored is None else ignored)
    if options["weight"] is None:
        return is_counted.sum()
    weights = materialized(options["weight"]).detach()
    return (weights[labels.long() * is_counted] * is_counted).sum()


def count_in(divisor: Formula) -> Number | None:
    """Return the count itself, past a limit or a small constant that keeps it from being 0."""
    sums = [part.value for part in walk(divisor) if isinstance(part, Leaf) and part.is_sum]
    return sums[0] if len(sums) == 1 else None


def count_of_mean(formula: Formula) -> Number | None:
    """Return the count of a formula that is one mean, but for constants."""
    while isinstance(formula, Operation) and not is_ratio(formula):
        parts = [each for each in formula.operands if not isinstance(each, float)]
        if len(parts) != 1:
            return None
        (formula,) = parts
    if isinstance(formula, Operation):
        return count_in(formula.operands[1])
    return formula.count if formula.kind is Kind.MEAN else None


def count_of_first_mean(formula: Formula) -> Number | None:
    """Return the count of the mean that was written first, which is a loss's main term."""
    return next(
        (count for part in walk(formula) if (count := count_of_mean(part)) is not None), None
    )


def count_of_main_mean(formula: Formula) -> Number | None:
    """As `count_of_first_mean`, but one that counts labels or a mask comes before a fixed one."""
    counts = (count_of_mean(part) for part in walk(formula))
    return next((each for each in counts if isinstance(each, Tensor)), count_of_first_mean(formula))


def drop_gradient_if_empty(tensor: Tensor, count: Number) -> None:
    """What was divided by a count of 0 has NaN for its gradient, even with a weight of 0."""
    if tensor.grad_fn is not None and (isinstance(count, Tensor) or count == 0):
        tensor.grad_fn.register_hook(partial(_zeros_unless, torch.as_tensor(count != 0)))


def _zeros_unless(condition: Tensor, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(None if each is None else torch.where(condition, each, 0) for each in gradients)
