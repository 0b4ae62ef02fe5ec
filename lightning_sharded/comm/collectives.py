"""Collectives on any backend. Over gloo, direct sends are faster than torch's own calls."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.lockstep.gate import before_direct_sends
from lightning_sharded.comm.upstream import is_traced, traced_all_gather, traced_all_reduce

# Up to this many bytes sent by a rank, direct sends beat a ring.
LARGEST_DIRECT_SUM = 2**21
TUNING_VARIABLE = "LIGHTNING_SHARDED_GLOO_TUNING"
TAG = 0x2D2D  # so that the user's own sends on a group never match ours


def is_tuned_for_gloo() -> bool:
    """Whether to use what only helps gloo. If not, the CPU makes the calls that a GPU makes."""
    setting = os.environ.get(TUNING_VARIABLE, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{TUNING_VARIABLE}={setting!r} is not a switch. Use 0 or 1.")
    return setting != "0"


class Transfers(dist.Work):
    """Sends and receives that are under way, and what to do when they have arrived."""

    def __init__(self, works: list[Any], then: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._works, self._then = works, then

    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._works:
            self._works.pop().wait()
        then, self._then = self._then, None
        if then is not None:
            then()
        return True


def _exchange(outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: Any) -> list[Any]:
    """One round trip. gloo's collectives take two for each rank, through a worker thread."""
    before_direct_sends(group)
    peers = [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
    receives = [dist.irecv(incoming[peer], None, group, TAG, group_src=peer) for peer in peers]
    sends = [dist.isend(outgoing[peer], None, group, TAG, group_dst=peer) for peer in peers]
    return receives + sends


def start_all_gather(parts: Sequence[Tensor], group: dist.ProcessGroup) -> Transfers:
    """Start to fill the other ranks' `parts`, and to send this rank's own."""
    return Transfers(_exchange([parts[group.rank()]] * len(parts), parts, group))


def start_reduce_scatter(
    output: Tensor, whole: Tensor, group: dist.ProcessGroup, averages: bool
) -> Transfers:
    """Start to put this rank's chunk of the sum of `whole`, or of its mean, in `output`."""
    size, rank = group.size(), group.rank()
    if size == 1 or not _sends_directly(whole):
        # torch 2.13 renamed it, and warns of the old name.
        start = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        work = start(output, whole, group=group, async_op=True)
        return Transfers([work], lambda: output.div_(size) if averages else None)
    # gloo's own is an all-reduce, which sends twice as much.
    outgoing = whole.chunk(size)
    is_in_place = output.data_ptr() == outgoing[rank].data_ptr()
    first = torch.empty_like(output) if is_in_place else output
    others = [first, *(torch.empty_like(output) for _ in range(size - 2))]

    def add_up() -> None:
        for part in (*others[1:], first if is_in_place else outgoing[rank]):
            output.add_(part)
        if averages:
            output.div_(size)

    incoming = [*others[:rank], outgoing[rank], *others[rank:]]
    return Transfers(_exchange(outgoing, incoming, group), add_up)


def _sends_directly(tensor: Tensor) -> bool:
    is_eager_on_cpu = tensor.is_cpu and not torch.compiler.is_compiling()
    return is_eager_on_cpu and tensor.is_contiguous() and is_tuned_for_gloo()


def all_gather(part: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    """Return every rank's part, on any backend. The result may hold `part` itself."""
    if not torch.compiler.is_dynamo_compiling() and is_traced(part):
        return traced_all_gather(part, group)
    parts = [torch.empty_like(part) for _ in range(group.size())]
    if _sends_directly(part):
        parts[group.rank()] = part.detach()
        start_all_gather(parts, group).wait()
    else:
        dist.all_gather(parts, part, group=group)
    return parts


def _sums_directly(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return _sends_directly(tensor) and 0 < tensor.nbytes * (group.size() - 1) <= LARGEST_DIRECT_SUM


def start_all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Any:
    """Start a sum in place, on any backend, and return the work to wait for."""
    if not _sums_directly(tensor, group):
        return dist.all_reduce(tensor, group=group, async_op=True)
    parts = [tensor if r == group.rank() else torch.empty_like(tensor) for r in range(group.size())]

    def add_up() -> None:  # In one order, for the same bits on all ranks.
        for part in parts[1:-1]:
            parts[0].add_(part)
        torch.add(parts[0], parts[-1], out=tensor)

    return Transfers(_exchange([tensor] * len(parts), parts, group), add_up)


def all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> None:
    """Sum the tensor over the group in place, on any backend and under the compiler."""
    if not torch.compiler.is_dynamo_compiling() and is_traced(tensor):
        tensor.copy_(traced_all_reduce(tensor, group))
    elif _sums_directly(tensor, group):
        start_all_reduce(tensor, group).wait()
    else:  # NCCL then stays on the current stream, and the compiler can trace it.
        dist.all_reduce(tensor, group=group)


@contextlib.contextmanager
def threads_that_wait_their_turn() -> Iterator[None]:
    """Make gloo's groups in this context. Their threads inherit a policy that preempts nobody.

    If no core is idle, gloo's socket thread otherwise preempts the rank that holds its lock, and
    spins on that lock for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox forbids it
            if is_tuned_for_gloo() and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def sum_by_sends(tensor: Tensor, ranks: Sequence[int], group: dist.ProcessGroup, tag: int) -> None:
    """Sum a CPU tensor in place over some ranks of a gloo group. A second thread may do that."""
    first, *others = ranks
    if group.rank() != first:
        dist.isend(tensor, first, group, tag).wait()  # type: ignore[union-attr]
        dist.irecv(tensor, first, group, tag).wait()  # type: ignore[union-attr]
        return
    term = torch.empty_like(tensor)
    for rank in others:
        dist.irecv(term, rank, group, tag).wait()  # type: ignore[union-attr]
        tensor.add_(term)
    Transfers([dist.isend(tensor, rank, group, tag) for rank in others]).wait()
