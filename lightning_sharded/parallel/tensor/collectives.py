"""The collectives between split layers, each with its mirror image in backward."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.collectives import all_reduce
from lightning_sharded.comm.observe import Observed
from lightning_sharded.comm.upstream import is_traced, traced_all_to_all, traced_reduce_scatter
from lightning_sharded.parallel.tensor.randomness import Randomness
from lightning_sharded.tensors.cuts import Cut, chunk_span, gather_parts, padded_to

_numbers = itertools.count()


@dataclass(eq=False)
class Peers:
    """Ranks that each compute a part of one result, and what they leave split beyond a block."""

    group: dist.ProcessGroup
    splits_sequence: bool = False
    splits_logits: bool = False
    # As Lockstep.wait_for_peers. It makes an error of a collective that only some would start.
    barrier: Callable[..., None] = lambda label, even_in_step=False: None
    order: list[int] | None = None  # the group's rank that holds each part, if not in turn
    # Whether the engine takes the mean of a tensor's gradient over these ranks.
    is_averaged: Callable[[Tensor], bool] = lambda tensor: False
    has_rules: bool = True  # If not, any use of their SplitTensors gathers them.
    on_gather: Callable[[Any], None] = lambda split: None
    lazy_gathers: int = 0  # of SplitTensors
    last_gathered_for: str = ""  # the name of the function that needed the latest
    # A compiled graph can name these only by a number.
    by_number: ClassVar[weakref.WeakValueDictionary[int, "Peers"]] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()
        if self.order is not None:
            self.rank = self.order.index(self.rank)
        self.randomness = Randomness(self.rank)
        self.number = next(_numbers)
        Peers.by_number[self.number] = self

    def can_split_tokens(self, count: int) -> bool:
        """Whether each rank gets at least two of so many tokens.

        A part with one token is contiguous in any order, and so acts unlike the whole tensor.
        """
        return chunk_span(count, self.size - 1, self.size)[1] > 1


def _observed(action: str, tensor: Tensor, peers: Peers) -> contextlib.AbstractContextManager[None]:
    if torch.compiler.is_compiling() or is_traced(tensor):
        return contextlib.nullcontext()
    return Observed(action, "a split activation", peers.group)


class CopyToTensorParallel(torch.autograd.Function):
    """A whole activation goes into split layers: each rank finds a part of its gradient."""

    @staticmethod
    @override
    def forward(ctx: Any, whole: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return whole.view_as(whole)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ReduceFromTensorParallel.apply(
            grad.clone(memory_format=torch.contiguous_format), ctx.peers
        ), None


class ReduceFromTensorParallel(torch.autograd.Function):
    """Partial sums become the whole activation, in place."""

    @staticmethod
    @override
    def forward(ctx: Any, partial: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        if torch.compiler.is_compiling() or is_traced(partial):
            partial = partial.clone()
        else:
            ctx.mark_dirty(partial)
        with _observed("reduce", partial, peers):
            all_reduce(partial, peers.group)
        return partial

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # The copy leaves the values alone, and makes a second derivative right.
        return (CopyToTensorParallel.apply(grad, ctx.peers) if grad.requires_grad else grad), None


class GatherFromTensorParallel(torch.autograd.Function):
    """The peers' parts become the whole tensor. Each gets its part of the gradient."""

    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        with _observed("gather", part, peers):
            return gather_parts(part, cut, peers.group, peers.order)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ScatterToTensorParallel.apply(grad, ctx.cut, ctx.peers), None, None


class ScatterToTensorParallel(torch.autograd.Function):
    """Each peer takes its part of a whole tensor. The gradient's parts are gathered."""

    @staticmethod
    @override
    def forward(ctx: Any, whole: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        return cut.part(whole, peers.rank, peers.size).clone(memory_format=torch.contiguous_format)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return GatherFromTensorParallel.apply(grad, ctx.cut, ctx.peers), None, None


class CopyOperand(CopyToTensorParallel):
    """For a whole tensor that meets a split activation. The check tells these by their name."""


class ScatterOperand(ScatterToTensorParallel):
    """The same, where each rank needs only its part of it."""


class ReduceScatterToSequenceParallel(torch.autograd.Function):
    """Partial sums become this rank's share of the tokens, for half the bytes of an all-reduce."""

    @staticmethod
    @override
    def forward(ctx: Any, partial: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        parts = [cut.part(partial, rank, peers.size) for rank in range(peers.size)]
        padded = [padded_to(p, cut.dim, parts[0].shape[cut.dim]).contiguous() for p in parts]
        if is_traced(partial):
            own = traced_reduce_scatter(padded, peers.group)
        else:
            own = torch.empty_like(padded[0])
            with _observed("reduce-scatter", partial, peers):
                dist.reduce_scatter(own, padded, group=peers.group)
        return own.narrow(cut.dim, 0, parts[peers.rank].shape[cut.dim]).contiguous()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return GatherFromSequenceParallel.apply(grad, ctx.cut, ctx.peers), None, None


class GatherFromSequenceParallel(GatherFromTensorParallel):
    """The tokens are gathered for split layers. The gradient is reduce-scattered."""

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ReduceScatterToSequenceParallel.apply(grad, ctx.cut, ctx.peers), None, None


class AllToAll(torch.autograd.Function):
    """A tensor that is split by the cut `before` becomes split by the cut `after`."""

    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, before: Cut, after: Cut, peers: Peers) -> Tensor:
        ctx.way_back, ranks = (after, before, peers), range(peers.size)
        outgoing = [after.part(part, rank, peers.size) for rank in ranks]
        shapes = [list(outgoing[peers.rank].shape) for _ in ranks]
        for rank, shape in enumerate(shapes):
            shape[before.dim] = before.length(rank, peers.size)
        sent_sizes, sizes = [piece.numel() for piece in outgoing], list(map(math.prod, shapes))
        if is_traced(part):
            received = traced_all_to_all(outgoing, sizes, peers.group)
        else:
            sent, received = part.new_empty(sum(sent_sizes)), part.new_empty(sum(sizes))
            for slot, piece in zip(sent.split(sent_sizes), outgoing, strict=True):
                slot.view(piece.shape).copy_(piece)
            with Observed("exchange", "tokens and heads", peers.group):
                dist.all_to_all_single(received, sent, sizes, sent_sizes, group=peers.group)
        pieces = zip(received.split(sizes), shapes, strict=True)
        return before.joined([piece.view(shape) for piece, shape in pieces])

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class ScaleGradient(torch.autograd.Function):
    """Leaves the values alone, and multiplies the gradient by a factor."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        scaled = grad * ctx.factor
        # The mean over ranks takes the factor out again, so a second derivative must not see it.
        return (grad + (scaled - grad).detach() if grad.requires_grad else scaled), None


class ScaleGradientOfView(ScaleGradient):
    """The same with no copy, for a tensor that is only read."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)


def even_cut(tensor: Tensor, dim: int) -> Cut:
    """Return a cut of one section. Its `dim` counts from the end, to survive broadcasting."""
    return Cut(dim % tensor.ndim - tensor.ndim, (tensor.shape[dim],))
