"""How to compute any rows of some logits, and their gradient."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.tensors.cuts import Cut, gather_parts

# Each chunk adds to the whole gradient of the weight, so a chunk with fewer rows is slow.
LEAST_CHUNK_ROWS, WIDTH_PER_CHUNK_ROW = 128, 8


class Columns(NamedTuple):
    """Which columns of the logits are this rank's own."""

    total: int
    peers: Peers | None = None  # None if the layer is not split
    are_split: bool = False  # Whether this rank can compute its own columns alone.

    @property
    def cut(self) -> Cut:
        """How the peers divide them."""
        return Cut(-1, (self.total,))

    @property
    def own(self) -> slice:
        """Those for which this rank computes the gradient."""
        if self.peers is None:
            return slice(0, self.total)
        ((start, length),) = self.cut.spans(self.peers.rank, self.peers.size)
        return slice(start, start + length)

    def announce_use(self, label: str) -> None:
        """Make an error of a use of split columns that only some peers come to."""
        if self.are_split and self.peers is not None:
            self.peers.barrier(label, even_in_step=True)


class Term(NamedTuple):
    """One product in the logits. A bias is a term too, and so is an adapter."""

    hidden: Tensor  # (tokens, width)
    own_weight: Tensor  # (own columns, width)
    weight: Tensor  # with all columns that this rank computes, and no gradient

    def detached(self) -> "Term":
        """Return the same term, outside autograd."""
        return Term(*map(Tensor.detach, self))


@dataclass(frozen=True)
class Step:
    """An elementwise function that was applied to the logits."""

    apply: Callable[[Tensor], Tensor]
    is_scale: bool = False
    is_cast: bool = False

    @property
    def is_linear(self) -> bool:
        """Whether it commutes with a scale, and its gradient needs no values."""
        return self.is_scale or self.is_cast


@dataclass
class HeadState:
    """What the calls of one output layer share."""

    # Whether a loss holds a gradient of the weight that it has computed in its forward pass.
    has_early_gradient = False


@dataclass
class Call:
    """What all logits share that come from one call of an output layer."""

    head: HeadState
    rows: Tensor  # those of the layer's own result
    is_observed = False  # See Note [The gradient of the logits].


@dataclass(frozen=True)
class Recipe:
    """The logits are the sum of the `terms`, at the `rows`, after the `steps`.

    Attributes:
        rows: The token of each row. It has the shape of the logits, less their `class_dim`.
        normalized_as: If `log_softmax` has followed the steps, the dtype of its result.
    """

    terms: tuple[Term, ...]
    columns: Columns
    calls: tuple[Call, ...]
    rows: Tensor
    class_dim: int
    steps: tuple[Step, ...] = ()
    normalized_as: torch.dtype | None = None

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that get a gradient: the input and the own weight of each term."""
        return [tensor for term in self.terms for tensor in (term.hidden, term.own_weight)]

    @property
    def width(self) -> int:
        """That of the layer's input."""
        return self.terms[0].hidden.shape[1]

    def chunks(self, rows: int) -> Iterator[slice]:
        """Yield the chunks of so many rows, which are about equally long."""
        longest = max(LEAST_CHUNK_ROWS, self.width // WIDTH_PER_CHUNK_ROW)
        count = -(-rows // longest)
        return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))

    def without_autocast(self) -> torch.autocast:
        """Return the context for any computing. The terms have the dtypes of the layer's call."""
        return torch.autocast(self.rows.device.type, enabled=False)

    def product(self, rows: Tensor, own_only: bool = False) -> Tensor:
        """Return the sum of the terms for these tokens, in the columns that this rank computes."""
        total = None
        for term in self.terms:
            hidden, weight = term.hidden[rows], term.own_weight if own_only else term.weight
            if total is not None and total.dtype == weight.dtype:
                total.addmm_(hidden, weight.T)
            else:
                total = hidden @ weight.T if total is None else total + hidden @ weight.T
        assert total is not None
        return total

    def after_steps(self, product: Tensor) -> Tensor:
        """Return the logits for the result of `product`, before any `log_softmax`."""
        return functools.reduce(lambda values, step: step.apply(values), self.steps, product)

    @torch.no_grad()
    def build(self, meta: Tensor) -> Tensor:
        """Return the whole logits, laid out as `meta` is. With split columns it is a collective."""
        columns = self.columns
        with self.without_autocast():
            values = self.after_steps(self.product(self.rows.flatten()))
            if columns.are_split and columns.peers is not None:
                values = gather_parts(values, columns.cut, columns.peers.group)
            if self.normalized_as is not None:
                values = values.log_softmax(-1, dtype=self.normalized_as)
        whole = values.view(*self.rows.shape, columns.total).movedim(-1, self.class_dim)
        if whole.stride() != meta.stride():
            whole = whole.new_empty_strided(meta.shape, meta.stride()).copy_(whole)
        return whole.detach()  # Autograd would forbid a write to a view.


def save_recipe(ctx: Any, recipe: Recipe, *others: Tensor | None) -> None:
    """Save these for backward, so that autograd frees the large tensors after it."""
    ctx.recipe, ctx.others = replace(recipe, terms=()), len(others)
    ctx.save_for_backward(*others, *(tensor for term in recipe.terms for tensor in term))


def saved_recipe(ctx: Any) -> tuple[Recipe, Sequence[Any]]:
    """Return what `save_recipe` took."""
    saved, size = ctx.saved_tensors, len(Term._fields)
    terms = (Term(*saved[start : start + size]) for start in range(ctx.others, len(saved), size))
    return replace(ctx.recipe, terms=tuple(terms)), saved[: ctx.others]
