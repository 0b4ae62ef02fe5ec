"""A unit as a module of ZeRO-3 parameters."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.backends.zero3.upstream import DeepSpeed, require_deepspeed
from lightning_sharded.sharding.inflight.registry import LOOPS
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.sharder import PlaceholderModule, Sharder
from lightning_sharded.sharding.units.unit import Unit, add_gradient, widened
from lightning_sharded.tensors.cuts import chunk_span, padded_to


class Zero3Unit(Unit):
    """Rows are padded, so that DeepSpeed's flat range of a weight is a chunk of whole rows."""

    def __init__(
        self,
        name: str,
        parts: Sequence[Tensor],
        sent_as: torch.dtype | None,
        sharder: "Zero3Sharder",
    ) -> None:
        mesh, options = sharder.mesh, sharder.options
        super().__init__(len(sharder.units), name, parts, mesh, sent_as)
        self._sharder, self._deepspeed = sharder, sharder.deepspeed
        self._holder = PlaceholderModule([self._padded(part) for part in parts])
        ranges = self._deepspeed.partition(
            self._holder, self.index, sent_as, options.cpu_offload, options.zero_options
        )
        self.shards = [self._own_rows(*pair) for pair in zip(ranges, parts, strict=True)]
        self.at_work = [
            nn.Parameter(torch.empty_like(part, dtype=sent_as), requires_grad=False)
            for part in parts
        ]
        # A write to these is not counted, and autograd so accepts the weights that it saved.
        self._destinations = [parameter.data for parameter in self.at_work]
        self._coordinator: Any = None  # the one that started the gather in flight
        self._release()

    def _padded(self, part: Tensor) -> Tensor:
        rows_per_rank = math.ceil(len(part) / self._axis.size)
        return padded_to(part, 0, rows_per_rank * self._axis.size)

    def _own_rows(self, flat: Tensor, part: Tensor) -> Tensor:
        _, rows = chunk_span(len(part), self._axis.rank, self._axis.size)
        return flat[: rows * part.shape[1:].numel()].view(rows, *part.shape[1:])

    @override
    def _start_gather(self) -> None:
        self._coordinator, _ = self._sharder.coordinators[self._sharder.loop]
        self._deepspeed.start_gather(self._coordinator, self._holder)

    @override
    def _finish_gather(self) -> None:
        # DeepSpeed gathers into new tensors, which autograd would keep alive until backward.
        with self._deepspeed.gathered(self._coordinator, self._holder):
            for target, values in zip(self._destinations, self._holder.parameters(), strict=True):
                target.untyped_storage().resize_(target.nbytes)
                target.copy_(values[: len(target)])

    @override
    def _release(self) -> None:
        for target in self._destinations:
            target.untyped_storage().resize_(0)

    @override
    def gather_buffer(self, position: int) -> Tensor:
        return self._destinations[position]

    @override
    def _reduce(self, gradients: dict[int, Tensor]) -> None:
        self._sharder.finish_reduction_in_flight()
        positions = list(gradients)
        padded = [self._padded(widened(gradients.pop(i))).contiguous() for i in positions]
        ranges, work = self._deepspeed.start_reduce_scatter(padded)
        self._sharder.leave_in_flight(partial(self._finish_reduction, work, positions, ranges))

    def _finish_reduction(self, work: Any, positions: list[int], ranges: list[Tensor]) -> None:
        work.wait()
        for position, flat in zip(positions, ranges, strict=True):
            own = self._own_rows(flat, self.at_work[position])
            at_rest = self.at_rest[position]  # A view would keep the whole buffer alive.
            add_gradient(at_rest, own.to(self.shards[position], copy=at_rest.grad is None))


class Zero3Sharder(Sharder):
    """Makes each unit a module of ZeRO-3 parameters."""

    require_installed = staticmethod(require_deepspeed)

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        super().__init__(mesh, options)
        self.deepspeed = DeepSpeed(mesh.weight_shards.group, mesh.device)
        # Each with its InflightParamRegistry. None is for calls outside any step.
        self.coordinators = {loop: self.deepspeed.new_coordinator() for loop in (*LOOPS, None)}

    @override
    def _make_unit(self, name: str, parts: Sequence[Tensor], sent_as: torch.dtype | None) -> Unit:
        return Zero3Unit(name, parts, sent_as, self)
