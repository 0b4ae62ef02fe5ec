"""Dealing the kept tokens evenly to ranks that each hold a share of the padded positions.

Under sequence or context parallelism, the last rank's positions are mostly padding. If each rank
only dropped its own, all would wait for the first.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.observe import Observed
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.tensors.cuts import Cut


class Share:
    """One rank's positions of a batch, and the exchange of its kept ones for an even share of all.

    Args:
        is_kept: A flag for each position, on the host, shaped as the tensor without its features.
        cut: How the ranks divide that tensor.
    """

    def __init__(self, is_kept: Tensor, cut: Cut, peers: Peers, device: torch.device) -> None:
        self._peers, rank, size = peers, peers.rank, peers.size
        # Each position's place among the kept ones, or -1.
        places = (is_kept.flatten().cumsum(0) - 1).view_as(is_kept).masked_fill(~is_kept, -1)
        by_holder = [cut.part(places[..., None], holder, size)[..., 0] for holder in range(size)]
        self.packed_cut = Cut(-2, (int(is_kept.sum()),))
        spans = [self.packed_cut.spans(taker, size)[0] for taker in range(size)]
        own = by_holder[rank]
        arriving = [_within(held, *spans[rank]) for held in by_holder]
        self._sent = [len(_within(own, *span)) for span in spans]
        self._received = list(map(len, arriving))
        order = torch.cat(arriving).argsort()
        self.is_kept, self.kept, self._order, self._order_back = (
            each.to(device, non_blocking=True)
            for each in (own >= 0, (own >= 0).flatten().nonzero()[:, 0], order, order.argsort())
        )

    def dealt(self, own_rows: Tensor) -> Tensor:
        """Return this rank's even share of the kept tokens, from its own. A collective."""
        arrived: Tensor = _SendRows.apply(own_rows, self._sent, self._received, self._peers)
        return arrived.index_select(0, self._order)

    def returned(self, even_rows: Tensor) -> Tensor:
        """Return the reverse of `dealt`. A collective."""
        rows = even_rows.index_select(0, self._order_back)
        own_rows: Tensor = _SendRows.apply(rows, self._received, self._sent, self._peers)
        return own_rows


def _within(places: Tensor, start: int, length: int) -> Tensor:
    return places[(places >= start) & (places < start + length)]


class _SendRows(torch.autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], peers: Peers
    ) -> Tensor:
        ctx.way_back = received, sent, peers
        arrived = rows.new_empty(sum(received), rows.shape[1])
        with Observed("exchange", "tokens that are no padding", peers.group):
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=peers.group)
        return arrived

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _SendRows.apply(grad, *ctx.way_back), None, None, None
