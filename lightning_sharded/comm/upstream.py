"""The private names of torch that communication needs. Each has a test."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

_TRACED = (FakeTensor, FunctionalTensor)


def collectives_started(group: dist.ProcessGroup) -> int:
    """Return how many collectives this rank has started on the group.

    gloo also counts sends and receives.
    """
    count: int = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def groups_held() -> list[dist.ProcessGroup]:
    """Return the process groups that this rank is in, also those that the user has made."""
    return list(dist.distributed_c10d._world.pg_names)


def gloo_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """Return a group that torch.distributed has no record of, so that threads can be ranks."""
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=30))
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    return group


def is_traced(tensor: Tensor) -> bool:
    """Whether it is one of the compiler's tensors, which have no values."""
    return isinstance(tensor, _TRACED)


def traced_all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return the sum, in a form that the compiler can lower.

    It translates torch.distributed's own calls only in Python code.
    """
    collectives = torch.ops._c10d_functional
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))
    return total


def traced_all_gather(part: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    """Return every rank's part, in a form that the compiler can lower."""
    collectives = torch.ops._c10d_functional
    stacked = collectives.all_gather_into_tensor(part[None], group.size(), group.group_name)
    return list(collectives.wait_tensor(stacked).unbind())


def traced_reduce_scatter(parts: list[Tensor], group: dist.ProcessGroup) -> Tensor:
    """Return the sum of all ranks' parts for this one, in a form that the compiler can lower."""
    collectives, name = torch.ops._c10d_functional, group.group_name
    own = collectives.reduce_scatter_tensor(torch.stack(parts), "sum", len(parts), name)
    total: Tensor = collectives.wait_tensor(own)[0]
    return total


def traced_all_to_all(pieces: list[Tensor], sizes: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send each rank its piece, and return the flat ones of these `sizes` that arrive."""
    collectives, sent_sizes = torch.ops._c10d_functional, [piece.numel() for piece in pieces]
    sent = torch.cat([piece.reshape(-1) for piece in pieces])
    started = collectives.all_to_all_single(sent, sizes, sent_sizes, group.group_name)
    received: Tensor = collectives.wait_tensor(started)
    return received


def is_profiling() -> bool:
    """Whether one of torch's profilers is recording."""
    return torch.autograd.profiler._is_profiler_enabled
