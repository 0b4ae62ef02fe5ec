"""A unit as a module of ZeRO-3 parameters."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.backends.zero3.upstream import DeepSpeed, require_deepspeed
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.registry import LOOPS
from lightning_sharded.sharding.units.engine import Engine, PlaceholderModule
from lightning_sharded.sharding.units.unit import Unit, add_gradient, widened
from lightning_sharded.tensors.cuts import chunk_span, padded_to


class Zero3Unit(Unit):
    """DeepSpeed's time goes by the number of parameters, so it gets all the weights as one.

    That one holds each rank's rows of every weight in turn, so a rank's flat range is its shards.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Tensor],
        rows_over: Role,
        sent_as: torch.dtype | None,
        engine: "Zero3Engine",
    ) -> None:
        mesh, options = engine.mesh, engine.options
        super().__init__(len(engine.units), name, parts, mesh, rows_over, sent_as)
        self._engine, self._deepspeed = engine, engine.deepspeed
        ranks = self.axis.size
        self._rows = [math.ceil(len(part) / ranks) for part in parts]  # of a rank, with padding
        self._sizes = [n * p.shape[1:].numel() for n, p in zip(self._rows, parts, strict=True)]
        self._holder = PlaceholderModule([self._flat(dict(enumerate(parts)))])
        (own,) = self._deepspeed.partition(
            self._holder, self.index, self.axis.group, sent_as, options.cpu_offload
        )
        # With `.data`, each has its own count of writes.
        ranges = zip(own.split(self._sizes), parts, strict=True)
        self.shards = [self._own_rows(flat, part.shape).data for flat, part in ranges]
        self._buffers = [parts[0].new_empty(ranks, size, dtype=sent_as) for size in self._sizes]
        # A write to a buffer is so not counted, and autograd accepts the weights that it saved.
        self.unsharded_params = [
            nn.Parameter(buffer.view(-1)[: part.numel()].view(part.shape).data, False)
            for buffer, part in zip(self._buffers, parts, strict=True)
        ]
        self._shapes = [part.shape for part in parts]
        self._coordinator: Any = None  # the one that started the gather in flight
        self._release()

    def _flat(self, tensors: dict[int, Tensor]) -> Tensor:
        """Join tensors of the shapes of the weights at these positions, and empty the dict."""
        ranks = self.axis.size
        by_rank = [
            padded_to(tensors.pop(i), 0, self._rows[i] * ranks).reshape(ranks, self._sizes[i])
            for i in list(tensors)
        ]
        return (by_rank[0] if len(by_rank) == 1 else torch.cat(by_rank, dim=1)).reshape(-1)

    def _own_rows(self, flat: Tensor, shape: torch.Size) -> Tensor:
        _, rows = chunk_span(shape[0], self.axis.rank, self.axis.size)
        return flat[: rows * shape[1:].numel()].view(rows, *shape[1:])

    @override
    def _start_gather(self) -> None:
        self._coordinator, _ = self._engine.coordinators[self._engine.loop]
        self._deepspeed.start_gather(self._coordinator, self._holder)

    @override
    def _finish_gather(self) -> None:
        # DeepSpeed gathers into a new tensor, which autograd would keep alive until backward.
        with self._deepspeed.gathered(self._coordinator, self._holder):
            (flat,) = self._holder.parameters()
            by_rank = flat.to(self._buffers[0].dtype).view(self.axis.size, sum(self._sizes))
            for buffer in self._buffers:
                buffer.untyped_storage().resize_(buffer.nbytes)
            torch.split_with_sizes_copy(by_rank, self._sizes, dim=1, out=self._buffers)

    @override
    def _release(self) -> None:
        for buffer in self._buffers:
            buffer.untyped_storage().resize_(0)

    @override
    def gather_buffer(self, position: int) -> Tensor:
        return self._buffers[position]

    @override
    def _reduce(self, gradients: dict[int, Tensor]) -> None:
        self._engine.finish_reduction_in_flight()
        positions = list(gradients)
        flat = widened(self._flat(gradients))
        (own,), work = self._deepspeed.start_reduce_scatter([flat], self.axis.group)
        self._engine.leave_in_flight(partial(self._finish_reduction, work, positions, own))

    def _finish_reduction(self, work: Any, positions: list[int], own: Tensor) -> None:
        work.wait()
        is_new = any(self.sharded_params[position].grad is None for position in positions)
        own = own.to(self.shards[0], copy=is_new)  # A view would keep the whole buffer alive.
        ranges = own.split([self._sizes[position] for position in positions])
        for position, flat in zip(positions, ranges, strict=True):
            add_gradient(
                self.sharded_params[position], self._own_rows(flat, self._shapes[position])
            )


class Zero3Engine(Engine):
    """Makes each unit a module of ZeRO-3 parameters."""

    require_installed = staticmethod(require_deepspeed)

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        super().__init__(mesh, options)
        self.deepspeed = DeepSpeed(mesh.device)
        # Each with its InflightParamRegistry. None is for calls outside any step.
        self.coordinators = {loop: self.deepspeed.new_coordinator() for loop in (*LOOPS, None)}

    @override
    def _make_unit(
        self, name: str, parts: Sequence[Tensor], rows_over: Role, sent_as: torch.dtype | None
    ) -> Unit:
        return Zero3Unit(name, parts, rows_over, sent_as, self)
