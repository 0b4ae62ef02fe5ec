"""Process groups whose other ranks do not exist. Under `ShapeOnlyMode`, their bytes are counted."""

from collections import Counter
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.advisor.upstream import count_results
from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.comm.mesh import Axis, Mesh
from lightning_sharded.tensors.upstream import tree_leaves


def absent_axis(size: int) -> Axis:
    """Return the first rank's axis among so many ranks. It takes its decisions alone."""
    store = dist.HashStore()
    return Axis(dist.ProcessGroup(store, 0, size), dist.ProcessGroup(store, 0, 1))


class AbsentMesh(Mesh):
    """The first rank's mesh, with its axes and no `DeviceMesh`."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.device = layout, torch.device("cpu")
        self._axes, self.world = {}, absent_axis(layout.world_size)
        self._by_role = {role: self._axis_for(role) for role in Role if self._has_use_for(role)}
        self._name_axes()

    @override
    def _new_axis(self, role: Role) -> Axis:
        return absent_axis(self.layout.size(role))


class _Done(dist.Work):
    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


_DONE = _Done()


def skip_collective(
    operator: Any, args: tuple[Any, ...], sent: Counter[Any], calls: Counter[Any]
) -> Any:
    """Return what one of torch's `c10d` operators does, and count it and its bytes by group."""
    boxed = next(value for value in args if isinstance(value, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(boxed)
    sent[group] += round(_bytes_sent(operator.__name__, args[0], group.size()))
    if "recv" not in operator.__name__:  # The sends to all peers go at once.
        calls[group] += 1 / (group.size() - 1) if "send" in operator.__name__ else 1  # type: ignore[assignment]
    work = _DONE.boxed()
    return work if count_results(operator) == 1 else (args[0], work)


def _bytes_sent(name: str, outputs: Any, ranks: int) -> float:
    """By one rank, in a ring."""
    nbytes = sum(leaf.nbytes for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
    share_of_others = (ranks - 1) / ranks
    if "recv" in name:
        return 0
    if "send" in name:
        return nbytes
    if "allreduce" in name:
        return 2 * nbytes * share_of_others
    if "reduce_scatter" in name:
        return nbytes * (ranks - 1)
    return nbytes * share_of_others
