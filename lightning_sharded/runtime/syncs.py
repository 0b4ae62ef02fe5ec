"""`sync_dist`, `all_gather` and torchmetrics, over the ranks that have distinct batches.

Both strategies also take their barrier, their broadcast and their decisions from here.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_sharded.batch.combine import column, global_value
from lightning_sharded.batch.exchange import SAMPLES, Parts, Scalar, as_vector, exchange
from lightning_sharded.batch.global_batch import GlobalBatch
from lightning_sharded.comm.agreement import value_of_rank, values_agree
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Lockstep, Request
from lightning_sharded.comm.mesh import Axis, Mesh
from lightning_sharded.tensors.shards import gather_whole, is_sharded
from lightning_sharded.tensors.upstream import current_backward
from lightning_sharded.tensors.whole.proxies import Proxy

_COMBINE: dict[str, Any] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


# Of two syncs that ranks wait for, that of the earlier loader and then the lower stage goes first.
_STAGES = 2**14
_AFTER_THE_MODEL = _STAGES - 1


class _Present(NamedTuple):
    """The tensors of the ranks that have come to a sync, where not all have or they differ."""

    tensors: list[Tensor]
    own: int | None  # the index of this rank's


class Syncs:
    """Collectives for the user's values. While a batch is worked on, any rank may lack such a call.

    It may have no batch left, or take another route. An idle rank brings nothing either.
    """

    def __init__(self, mesh: Mesh, lockstep: Lockstep, batch: GlobalBatch | None = None) -> None:
        self._mesh, self.lockstep, self._batch = mesh, lockstep, batch
        self._ranks = mesh.distinct_batches
        self._context = mesh.context_parallel.rank if mesh.context_parallel else 0
        self.loader: int | None = None  # the index of the one whose batch is worked on
        self.has_all_data = False

    @property
    def _is_idle(self) -> bool:
        return self._is_in_batch and self._batch is not None and not self._batch.samples

    @property
    def _is_in_batch(self) -> bool:
        return self.loader is not None or current_backward() != -1

    def _all_come(self, what: str, detail: object, stage: int, is_optional: bool = False) -> bool:
        """Whether all ranks are here with the same detail. If not, call `_gather_present`."""
        is_optional |= self._is_in_batch
        request = Request.SYNC_IN_STEP if is_optional else Request.BARRIER
        subject = min(self.loader or 0, 2**10 - 1) * _STAGES + stage if is_optional else 0
        checksum = zlib.crc32(f"{what} {detail} {self._is_idle}".encode())
        return self.lockstep.ask(request, subject, checksum, label=what)

    def _gather_present(self, what: str, value: Any) -> dict[int, Any]:
        own = None if self._is_idle else (self._context, self._ranks.rank, value)
        # Context-parallel ranks are in this exchange too, each with the same batch's value.
        everyones = self.lockstep.exchange(what, own)
        found = {rank: each for context, rank, each in everyones if context == self._context}
        return found or {self._ranks.rank: value}

    def _if_uneven(
        self, what: str, tensor: Tensor, stage: int = _AFTER_THE_MODEL
    ) -> _Present | None:
        """Return None if all ranks are here with one shape."""
        if self.has_all_data:
            return _Present([tensor.detach()], 0)
        if self._all_come(what, (tensor.shape, tensor.dtype), stage):
            return None
        found = self._gather_present(what, tensor.detach().to("cpu", copy=True))
        own = list(found).index(self._ranks.rank) if self._ranks.rank in found else None
        return _Present([part.to(tensor.device) for part in found.values()], own)

    def parts_of(self, scalar: Scalar, is_optional: bool = False) -> list[Parts]:
        """Return the parts of a scalar, from the ranks that are here.

        With `is_optional`, a rank may lack this call between batches too.
        """
        what, description, device = "a mean over ranks", scalar.description, self._mesh.device
        if not self.has_all_data:
            if self._all_come(what, description, _AFTER_THE_MODEL, is_optional):
                return exchange([scalar], self._mesh, are_alike=True)[description.label]
        own = description, as_vector(scalar.row, device).cpu()
        found = [own] if self.has_all_data else self._gather_present(what, own).values()
        parts = [Parts(each, row.to(device)[None], None) for each, row in found]
        return [each for each in parts if each.description.label == description.label]

    def reduce(self, tensor: Tensor, reduce_op: Any) -> Tensor:
        """Reduce the tensor in place, as by "mean", "sum", "max", "min" or "product", and return
        it.
        """
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        is_mean = name in ("mean", "avg")
        with self._unwatched():
            own = tensor = _plain(tensor)
            if is_mean and not tensor.is_floating_point():
                # Lightning takes the mean of sample counts, which uneven batches make fractional.
                tensor = tensor.to(torch.get_default_dtype())
            if is_mean and tensor.numel() == 1 and self._batch is not None and self._ranks.size > 1:
                parts = self.parts_of(self._as_scalar(tensor))
                tensor.detach().copy_(global_value(parts, column(parts, SAMPLES)))
            else:
                self._reduce(tensor.detach(), "sum" if is_mean else name, is_mean)
            self._note(own, tensor)
        return tensor

    def _as_scalar(self, tensor: Tensor) -> Scalar:
        """A mean over items weighs by those. For anything else, the user has asked for ranks."""
        assert self._batch is not None
        formula = self._batch.tracer.formula_of_alias(tensor)
        is_mean = formula is not None and not formula.is_sum
        scalar = self._batch.scalar("a mean", tensor, formula if is_mean else None)
        if not is_mean or not self._batch.samples:
            scalar.row[SAMPLES] = 1
        return scalar

    def _reduce(self, tensor: Tensor, name: str, is_mean: bool) -> None:
        count = self._ranks.size
        if (present := self._if_uneven(f"a {name} over ranks", tensor)) is not None:
            tensor.copy_(_COMBINE[name](torch.stack(present.tensors), 0))
            count = len(present.tensors)
        elif count > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, name.upper()), group=self._ranks.group)
        if is_mean:
            tensor.div_(count)

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        """Return all ranks' tensors, stacked.

        Those of unequal length are joined, as on one device.
        """
        with self._unwatched():
            own = _plain(tensor)
            gathered = self._gather("all_gather", own if sync_grads else own.detach())
            self._note(own, gathered)
        return gathered

    def gather_statistics(self, tensor: Tensor, layer: int) -> Tensor:
        """As `all_gather` with gradients, inside the BatchNorm layer with this number."""
        with self._unwatched():
            return self._gather("a BatchNorm", tensor, min(layer, _AFTER_THE_MODEL - 1))

    def _gather(self, what: str, tensor: Tensor, stage: int = _AFTER_THE_MODEL) -> Tensor:
        if self._batch is not None and tensor.requires_grad:
            self._batch.shares_gradients = True
        present = self._if_uneven(what, tensor, stage)
        add_up = partial(self._add_up, f"the gradient of {what}", self.lockstep.rounds)
        gathered: Tensor = _AllGather.apply(tensor, present, self._ranks, add_up)
        return gathered

    def _add_up(self, what: str, round_of_gather: int, tensor: Tensor) -> Tensor:
        """The latest gather goes first, and only with those that other ranks made with it."""
        latest = 0 if self._batch is None else self._batch.rounds_at_backward
        stage = (latest - round_of_gather) % _STAGES
        total = tensor.clone(memory_format=torch.contiguous_format)
        if (present := self._if_uneven(what, total, stage)) is not None:
            return torch.stack(present.tensors).sum(0)
        dist.all_reduce(total, group=self._ranks.group)
        return total

    @contextlib.contextmanager
    def world_barrier(self) -> Iterator[None]:
        """Surround a front end's own barrier. A rank that is early serves the others."""
        self.lockstep.barrier(Label.USERS_BARRIER)
        with self._mesh.own_world_collectives():
            yield

    def broadcast(self, value: Any, source: int) -> Any:
        """Return that rank's value. It goes between the hosts, so it waits for no device."""
        self.lockstep.barrier(Label.BROADCAST)
        return value_of_rank(value, source, self._mesh.world.control)

    def decide(self, decision: bool, needs_all: bool) -> bool:
        """Return whether all ranks have decided so, or without `needs_all` whether any has."""
        self.lockstep.barrier(Label.DECISION)
        agreed = values_agree(int(decision), self._mesh.world.control)
        return decision if agreed else not needs_all

    def gather_metric_state(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        """Return each rank's tensor, as torchmetrics wants of a `dist_sync_fn`."""
        if group is not None:
            return gather_all_tensors(tensor, group)
        with self._unwatched(), self._with_earlier_batches():
            if (present := self._if_uneven("a metric's sync", tensor)) is not None:
                return [part for part in present.tensors if part.numel()] or present.tensors
            return _gathered(tensor, self._ranks)

    @contextlib.contextmanager
    def _with_earlier_batches(self) -> Iterator[None]:
        """An idle rank has its own state of a metric too."""
        batch, self._batch = self._batch, None
        try:
            yield
        finally:
            self._batch = batch

    def _unwatched(self) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext() if self._batch is None else self._batch.watch.switched(False)
        )

    def _note(self, own: Tensor, result: Tensor) -> None:
        if self._batch is not None:
            self._batch.tracer.note_sync(own, result)


def _gathered(tensor: Tensor, ranks: Axis) -> list[Tensor]:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(ranks.size)]
    dist.all_gather(parts, tensor, group=ranks.group)
    return parts


class _AllGather(torch.autograd.Function):
    """torch's own needs equal shapes, and over gloo its backward needs the world group."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, present: _Present | None, ranks: Axis, add_up: Any
    ) -> Tensor:
        parts, own = present or (_gathered(tensor, ranks), ranks.rank)
        ctx.add_up, ctx.shape, ctx.own = add_up, tensor.shape, None
        if own is not None:
            start = sum(part.numel() for part in parts[:own])
            ctx.own = slice(start, start + tensor.numel())
        are_alike = len({part.shape for part in parts}) == 1
        return torch.stack(parts) if are_alike else torch.cat(parts).unsqueeze(0).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = _Sum.apply(grad, ctx.add_up).flatten()
        own = grad.new_zeros(ctx.shape) if ctx.own is None else total[ctx.own].view(ctx.shape)
        return own, None, None, None


class _Sum(torch.autograd.Function):
    """Over the ranks. It is its own derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.add_up = add_up
        return add_up(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.add_up), None


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Proxy):
        return tensor.materialize()
    return gather_whole(tensor) if is_sharded(tensor) else tensor
