"""FSDP2's two collectives as direct sends, which on gloo beat all-gather and reduce-scatter."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.engines.fsdp2.upstream import AllGather, ReduceScatter


class _Transfers(dist.Work):
    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True


def _exchange(outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: Any) -> _Transfers:
    peers = [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
    receives = [dist.irecv(incoming[peer], group=group, group_src=peer) for peer in peers]
    sends = [dist.isend(outgoing[peer], group=group, group_dst=peer) for peer in peers]
    return _Transfers(receives + sends)


class _Allocator:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class DirectAllGather(_Allocator, AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        # FSDP2 passes an input that is already this rank's part of the output.
        work = _exchange([input_tensor] * group.size(), output_tensor.chunk(group.size()), group)
        if async_op:
            return work
        work.wait()
        return None


class DirectReduceScatter(_Allocator, ReduceScatter):
    """The CPU has no streams, so to overlap with backward its result is completed by `wait`."""

    def __init__(self) -> None:
        self.may_return_early = False
        self._complete: Callable[[], None] | None = None

    def wait(self) -> None:
        complete, self._complete = self._complete, None
        if complete is not None:
            complete()

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        size, rank = group.size(), group.rank()
        outgoing = input_tensor.chunk(size)
        others = [output_tensor, *(torch.empty_like(output_tensor) for _ in range(size - 2))]
        work = _exchange(outgoing, [*others[:rank], outgoing[rank], *others[rank:]], group)
        averages = op == dist.ReduceOp.AVG  # Otherwise FSDP2 divides the result next.

        def complete() -> None:
            work.wait()
            for part in (*others[1:], outgoing[rank]):
                output_tensor.add_(part)
            if averages:
                output_tensor.div_(size)

        self._complete = complete
        if not (self.may_return_early and averages):
            self.wait()
