"""What is computed from the logits a few rows at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.collectives import all_gather
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.observe import Observed
from lightning_sharded.parallel.logits.recipe import Columns, Recipe, save_recipe, saved_recipe
from lightning_sharded.parallel.logits.stand_in import Logits, built


class Formula(NamedTuple):
    """A row's score is the sum of three numbers of its logits, each times its factor here."""

    logsumexp: float = 0.0
    at_label: float = 0.0
    mean: float = 0.0


@dataclass(frozen=True)
class Scores:
    """What to compute for some of the rows.

    Attributes:
        places: Their indices among all rows.
        labels: A column for each of them.
        weights: If given, the result is the sum of the scores times these.
    """

    formula: Formula
    places: Tensor
    labels: Tensor
    weights: Tensor | None = None


def compute_scores(logits: Logits, scores: Scores) -> Tensor:
    """Return the scores, or their weighted sum, in at least fp32."""
    recipe, part = logits.recipe, logits.part
    recipe.columns.announce_use(f"{Label.SPLIT_LOSS}, in {len(scores.places)} rows")
    is_tracked = part.requires_grad and torch.is_grad_enabled()
    # A sum's gradient is known but for one factor, so computing it now saves a second product.
    # It is as large as the weight, so only one loss at a time gets to keep one. Without the loss
    # scale it would underflow in fp16.
    head = recipe.calls[0].head
    is_early = is_tracked and scores.weights is not None and not head.has_early_gradient
    is_early = is_early and all(term.weight.dtype != torch.float16 for term in recipe.terms)
    head.has_early_gradient |= is_early
    with torch.set_grad_enabled(is_tracked):
        result: Tensor = _Score.apply(recipe, logits.meta, scores, is_early, part, *recipe.operands)
    return result


@torch.no_grad()
def compute_argmax(logits: Logits) -> Tensor:
    """Return the first of the largest columns in each row."""
    recipe, rows = logits.recipe, logits.recipe.rows.flatten()
    columns = recipe.columns
    columns.announce_use(Label.SPLIT_ARGMAX)
    with recipe.without_autocast():
        chunks = (recipe.product(rows[chunk]) for chunk in recipe.chunks(len(rows)))
        found = [recipe.after_steps(product).max(-1) for product in chunks]
    largest, indices = (torch.cat(each) for each in zip(*found, strict=True))
    if columns.are_split:
        holder = _from_all_peers(largest, columns).argmax(0, keepdim=True)
        indices = _from_all_peers(indices + columns.own.start, columns).gather(0, holder)
    return indices.view(recipe.rows.shape)


def _from_all_peers(own: Tensor, columns: Columns) -> Tensor:
    assert columns.peers is not None
    with Observed("gather", "a split activation", columns.peers.group):
        return torch.stack(all_gather(own.contiguous(), columns.peers.group))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _own_labels(labels: Tensor, columns: Columns) -> tuple[Tensor, Tensor]:
    """Return the labels as indices of the own columns, and which of them are another peer's."""
    own = columns.own
    # A label outside the whole vocabulary stays in, so that it fails as it does on one device.
    is_word = (labels >= 0) & (labels < columns.total)
    elsewhere = ((labels < own.start) | (labels >= own.stop)) & is_word
    return (labels - own.start).masked_fill(elsewhere, 0)[:, None], elsewhere[:, None]


def _score(
    values: Tensor, labels: Tensor, formula: Formula, split: Columns | None = None
) -> tuple[Tensor, Tensor]:
    """Return the score and the logsumexp of each row. With `split`, the peers have the rest."""
    values = _widened(values)
    normalizer = values.logsumexp(1)
    linear = torch.zeros_like(normalizer)
    if formula.at_label:
        index, elsewhere = (labels[:, None], None) if split is None else _own_labels(labels, split)
        picked = values.gather(1, index)
        picked = picked if elsewhere is None else picked.masked_fill(elsewhere, 0)
        linear = formula.at_label * picked[:, 0]
    if formula.mean:
        count = values.shape[1] if split is None else split.total
        linear = linear + formula.mean / count * values.sum(1)
    if split is not None:
        linears, normalizers = _from_all_peers(torch.stack([linear, normalizer]), split).unbind(1)
        linear, normalizer = linears.sum(0), normalizers.logsumexp(0)
    return linear + formula.logsumexp * normalizer if formula.logsumexp else linear, normalizer


class _Gradients:
    """Adds up the gradients of a recipe's operands, one chunk at a time."""

    def __init__(self, recipe: Recipe, scores: Scores, are_needed: tuple[bool, ...]) -> None:
        self._recipe, self._scores = recipe, scores
        self.sums = [
            torch.zeros_like(operand, dtype=torch.promote_types(operand.dtype, torch.float32))
            if is_needed
            else None
            for operand, is_needed in zip(recipe.operands, are_needed, strict=True)
        ]

    def add(
        self, rows: Tensor, product: Tensor, labels: Tensor, normalizer: Tensor, factors: Tensor
    ) -> None:
        """Add that of `(scores * factors).sum()`, given the product in the own columns."""
        of_product = self._of_product(product, labels, normalizer[:, None], factors[:, None])
        sums = iter(self.sums)
        for term in self._recipe.terms:
            grad, of_hidden, of_weight = of_product.to(term.weight.dtype), next(sums), next(sums)
            if of_hidden is not None:
                of_hidden.index_add_(0, rows, (grad @ term.own_weight).to(of_hidden.dtype))
            if of_weight is not None and of_weight.dtype == grad.dtype:
                of_weight.addmm_(grad.T, term.hidden[rows])
            elif of_weight is not None:
                of_weight.add_(grad.T @ term.hidden[rows])

    def results(self) -> list[Tensor | None]:
        """Return the sums, in the dtypes of their operands."""
        pairs = zip(self.sums, self._recipe.operands, strict=True)
        return [None if total is None else total.to(operand.dtype) for total, operand in pairs]

    def _of_product(
        self, product: Tensor, labels: Tensor, normalizer: Tensor, factors: Tensor
    ) -> Tensor:
        recipe, formula = self._recipe, self._scores.formula
        with torch.enable_grad():
            product = product.detach().requires_grad_()
            values = recipe.after_steps(product)
        grad = (values - normalizer).exp_().mul_(formula.logsumexp * factors)
        if formula.at_label:
            index, elsewhere = _own_labels(labels, recipe.columns)
            grad.scatter_add_(1, index, (formula.at_label * factors).masked_fill(elsewhere, 0))
        if formula.mean:
            grad.add_(formula.mean / recipe.columns.total * factors)
        if not recipe.steps:
            return grad
        return torch.autograd.grad(values, product, grad.to(values.dtype))[0]


class _Score(torch.autograd.Function):
    """See Note [The gradient of the logits], in the package's docstring."""

    @staticmethod
    @override
    def forward(
        ctx: Any, recipe: Recipe, meta: Tensor, scores: Scores, is_early: bool, *inputs: Tensor
    ) -> Tensor:
        part, columns = inputs[0], recipe.columns
        split = columns if columns.are_split else None
        rows, wide = recipe.rows.flatten()[scores.places], _widened(part.new_empty(0)).dtype
        results, normalizers = (torch.empty_like(rows, dtype=wide) for _ in range(2))
        early = _Gradients(recipe, scores, ctx.needs_input_grad[5:]) if is_early else None
        weights = None if scores.weights is None else scores.weights.to(wide)
        with recipe.without_autocast():
            for chunk in recipe.chunks(len(rows)):
                product, labels = recipe.product(rows[chunk]), scores.labels[chunk]
                found = _score(recipe.after_steps(product), labels, scores.formula, split)
                results[chunk], normalizers[chunk] = found
                if early is not None and weights is not None:
                    own = product if split else product[:, columns.own]
                    early.add(rows[chunk], own, labels, found[1].to(wide), weights[chunk])
        ctx.meta, ctx.scores, ctx.is_early = meta, scores, is_early
        save_recipe(ctx, recipe, part, rows, normalizers, *(early.results() if early else ()))
        return results if weights is None else (results * weights).sum()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        recipe, (part, rows, normalizers, *early) = saved_recipe(ctx)
        scores, unused = ctx.scores, (None,) * 4
        factors = grad if scores.weights is None else grad * scores.weights.to(grad.dtype)
        if torch.is_grad_enabled() or any(call.is_observed for call in recipe.calls):
            whole = _whole_gradient(part, recipe, ctx.meta, scores, factors)
            return *unused, whole, *[None] * len(recipe.operands)
        if ctx.is_early and len(rows):  # The mean of no rows has an infinite gradient.
            return *unused, None, *[None if each is None else each * grad for each in early]
        gradients = _Gradients(recipe, scores, ctx.needs_input_grad[5:])
        with recipe.without_autocast():
            for chunk in recipe.chunks(len(rows)):
                product, labels = recipe.product(rows[chunk], own_only=True), scores.labels[chunk]
                gradients.add(rows[chunk], product, labels, normalizers[chunk], factors[chunk])
        return *unused, None, *gradients.results()


def _whole_gradient(
    part: Tensor, recipe: Recipe, meta: Tensor, scores: Scores, factors: Tensor
) -> Tensor:
    """Build the logits after all, and let autograd find their gradient."""
    formula = scores.formula
    if recipe.normalized_as is not None:  # These logits have had their logsumexp taken off.
        formula = formula._replace(logsumexp=0.0)
    with torch.enable_grad():
        whole = built(part, recipe, meta)
        values = whole.movedim(recipe.class_dim, -1).reshape(-1, recipe.columns.total)
        results, _ = _score(values[scores.places], scores.labels, formula)
    return torch.autograd.grad(results, whole, factors, create_graph=torch.is_grad_enabled())[0]
