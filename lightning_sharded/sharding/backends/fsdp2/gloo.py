"""FSDP2's two collectives on the CPU, which has no streams to overlap them with."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.collectives import Transfers, start_all_gather, start_reduce_scatter
from lightning_sharded.sharding.backends.fsdp2.upstream import AllGather, ReduceScatter


class _Allocator:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class DirectAllGather(_Allocator, AllGather):
    """FSDP2's all-gather, as one send to each other rank."""

    @override
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        # FSDP2 passes an input that is already this rank's part of the output.
        work = start_all_gather(output_tensor.chunk(group.size()), group)
        if async_op:
            return work
        work.wait()
        return None


class ReduceScatterWithoutStreams(_Allocator, ReduceScatter):
    """It may return before it has the result, where FSDP2 will take only views of that."""

    def __init__(self) -> None:
        self.may_return_early = False
        self._under_way: Transfers | None = None

    def wait(self) -> None:
        """Complete the reduction that returned early, if there is one."""
        under_way, self._under_way = self._under_way, None
        if under_way is not None:
            under_way.wait()

    @override
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        averages = op == dist.ReduceOp.AVG  # Otherwise FSDP2 divides the result next.
        self._under_way = start_reduce_scatter(output_tensor, input_tensor, group, averages)
        if not (self.may_return_early and averages):
            self.wait()
