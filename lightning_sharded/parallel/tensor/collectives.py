"""The collectives between split layers, each with its mirror image in backward."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.collectives import all_reduce
from lightning_sharded.comm.observe import Observed
from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.parallel.tensor.randomness import Randomness
from lightning_sharded.tensors.cuts import Cut, gather_parts, padded_to

_numbers = itertools.count()


@dataclass(eq=False)
class Peers:
    """The tensor-parallel ranks, and what they leave split beyond a block."""

    group: dist.ProcessGroup
    splits_sequence: bool = False
    splits_logits: bool = False
    # This makes an error of a collective that only some peers would start. As Lockstep.meet_peers.
    meet: Callable[..., None] = lambda place, even_in_step=False: None
    lazy_gathers: int = 0  # of Split tensors
    last_gathered_for: str = ""  # the name of the function that needed the latest
    # A compiled graph can name these only by a number.
    by_number: ClassVar[weakref.WeakValueDictionary[int, "Peers"]] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()
        self.randomness = Randomness(self.rank)
        self.number = next(_numbers)
        Peers.by_number[self.number] = self


def _observed(action: str, tensor: Tensor, peers: Peers) -> contextlib.AbstractContextManager[None]:
    if torch.compiler.is_compiling() or is_traced(tensor):
        return contextlib.nullcontext()
    return Observed(action, "a split activation", peers.group)


class Fork(torch.autograd.Function):
    """A whole activation goes into split layers: each rank finds a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Join.apply(grad.clone(memory_format=torch.contiguous_format), ctx.peers), None


class Join(torch.autograd.Function):
    """Partial sums become the whole activation, in place."""

    @staticmethod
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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Fork leaves the values alone, and makes a second derivative right.
        return (Fork.apply(grad, ctx.peers) if grad.requires_grad else grad), None


class GatherParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        with _observed("gather", part, peers):
            return gather_parts(part, cut, peers.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return TakePart.apply(grad, ctx.cut, ctx.peers), None, None


class TakePart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        return cut.part(whole, peers.rank, peers.size).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return GatherParts.apply(grad, ctx.cut, ctx.peers), None, None


class ForkOperand(Fork):
    """For a whole tensor that meets a split activation. The check tells these by their name."""


class TakePartOfOperand(TakePart):
    """The same, where each rank needs only its part of it."""


class JoinAndTake(torch.autograd.Function):
    """A reduce-scatter: half the traffic of a Join."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, cut: Cut, peers: Peers) -> Tensor:
        ctx.cut, ctx.peers = cut, peers
        parts = [cut.part(partial, rank, peers.size) for rank in range(peers.size)]
        padded = [padded_to(p, cut.dim, parts[0].shape[cut.dim]).contiguous() for p in parts]
        own = torch.empty_like(padded[0])
        with _observed("reduce-scatter", partial, peers):
            dist.reduce_scatter(own, padded, group=peers.group)
        return own.narrow(cut.dim, 0, parts[peers.rank].shape[cut.dim]).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return GatherAndFork.apply(grad, ctx.cut, ctx.peers), None, None


class GatherAndFork(GatherParts):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return JoinAndTake.apply(grad, ctx.cut, ctx.peers), None, None


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        scaled = grad * ctx.factor
        # The mean over ranks takes the factor out again, so a second derivative must not see it.
        return (grad + (scaled - grad).detach() if grad.requires_grad else scaled), None


def even_cut(tensor: Tensor, dim: int) -> Cut:
    """Of one section. Its `dim` counts from the end, so that it survives broadcasting."""
    return Cut(dim % tensor.ndim - tensor.ndim, (tensor.shape[dim],))
