"""`global_batch_size`: the micro-batches of an accumulation window count as one batch.

After each backward pass, the gradients are those of the window so far. So the new micro-batch gets
its share of the window's items, and the earlier gradients are scaled down by that share.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sharded.batch import combine
from lightning_sharded.batch.exchange import BATCH_SIZE, SAMPLES, VALUE, Description, Parts
from lightning_sharded.comm.messages import warn_on_first_rank


def joined(groups: Sequence[Parts]) -> list[Parts]:
    """Return the parts of several micro-batches as those of one batch."""
    rows: dict[Description, list[Tensor]] = {}
    for parts in groups:
        rows.setdefault(parts.description._replace(label=None), []).append(parts.rows.detach())
    return [Parts(description, torch.cat(each), None) for description, each in rows.items()]


class Window:
    """Follows the losses of one run's windows. It starts no collective."""

    def __init__(self) -> None:
        self.size = 1  # in micro-batches. The loop divides each loss by it.
        self._groups: list[Parts] = []
        self._weighted_loss = torch.zeros(())  # of which the gradients are the derivatives
        self._count, self._has_warned = 0, False

    def open(self, size: int) -> None:
        """Start a window of so many micro-batches."""
        self.size, self._groups = size, []
        self._count += 1

    @property
    def is_empty(self) -> bool:
        """Whether no micro-batch has been added."""
        return not self._groups

    def add(self, groups: list[Parts]) -> None:
        """Add the ranks' parts of a micro-batch's loss."""
        self._groups = joined([*self._groups, *groups])

    def loss(self) -> Tensor:
        """Return the loss of the window so far, as one batch."""
        return combine.global_value(self._groups, combine.column(self._groups, SAMPLES))

    def weigh(self, groups: list[Parts], loss: Tensor, by_items: bool) -> tuple[Tensor, Tensor]:
        """Return the factors of the earlier gradients, and of the micro-batch that was added last.

        Args:
            groups: The parts of its loss.
            loss: The value of that.
            by_items: False weights it by its samples, whatever the loss averages.
        """
        by_items = by_items and combine.goes_by_terms(self._groups)
        is_first = len(combine.column(groups, VALUE)) == len(combine.column(self._groups, VALUE))
        if by_items and any(parts.description.is_total for parts in self._groups):
            earlier = share = torch.ones_like(loss)
        else:
            counts = by_items and any(map(_is_counted, self._groups))
            share = (_items(groups, counts) / _items(self._groups, counts)).nan_to_num()
            earlier = 1 - share
        own = torch.where(share > 0, share * loss, 0)
        self._weighted_loss = own if is_first else earlier * self._weighted_loss + own
        if by_items and not is_first:
            self._warn_if_inexact()
        return earlier, share * self.size

    def _warn_if_inexact(self) -> None:
        """The look waits for the device, so it gets ever rarer."""
        if self._has_warned or self._count.bit_count() != 1:
            return
        if combine.single_mean(self._groups, combine.column(self._groups, SAMPLES)) is not None:
            return
        whole = self.loss()
        if (self._weighted_loss - whole).abs() > 1e-5 * whole.abs():
            self._has_warned = True
            warn_on_first_rank(
                "This loss cannot be accumulated exactly, since its terms average over different "
                "items or it is not linear in them. Each micro-batch is weighted by the count of "
                f"its main term, which gives {self._weighted_loss:.6g} where one batch gives "
                f"{whole:.6g}. For one device's gradients, use a batch_size that needs no "
                "accumulation, or give all terms the same mask."
            )


def _is_counted(parts: Parts) -> bool:
    return any(term.is_counted for term in parts.description.terms)


def _items(groups: list[Parts], counts: bool) -> Tensor:
    """Among losses that count items, a plain zero stands for a batch that has none."""
    if not counts:
        return combine.column(groups, SAMPLES).detach().sum()
    items = [
        parts.rows[:, BATCH_SIZE] * (_is_counted(parts) or parts.rows[:, VALUE] != 0)
        for parts in groups
    ]
    return torch.cat(items).detach().sum()
