"""`sync_dist`, `all_gather` and torchmetrics, over the ranks that have distinct batches."""

import gc
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_sharded.comm.lockstep.protocol import Lockstep, Request
from lightning_sharded.comm.mesh import Axis, Mesh
from lightning_sharded.tensors.shards import gather_whole, is_sharded
from lightning_sharded.tensors.whole.proxies import Proxy

_COMBINE: dict[str, Any] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


class Syncs:
    """Collectives for the user's values. In evaluation, a rank may have no such call left."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep) -> None:
        self._lockstep, self._ranks = lockstep, mesh.distinct_batches
        self._context = mesh.context_parallel.rank if mesh.context_parallel else 0
        # The loader's index during an evaluation step. A rank may have no such step left.
        self.evaluation_step: int | None = None
        self.has_all_data = False

    def _if_uneven(self, what: str, tensor: Tensor) -> list[Tensor] | None:
        """None if all ranks are here with one shape. Otherwise the tensors of those that are."""
        if self.has_all_data:
            return [tensor]
        request = Request.MEET if self.evaluation_step is None else Request.SYNC_IN_STEP
        detail = zlib.crc32(f"{what} {tensor.shape} {tensor.dtype}".encode())
        if self._lockstep.ask(request, self.evaluation_step or 0, detail, place=what):
            return None
        # Context-parallel ranks are in this exchange too, each with the same batch's value.
        everyones = self._lockstep.exchange(what, (self._context, tensor.detach().cpu()))
        return [part.to(tensor.device) for context, part in everyones if context == self._context]

    def reduce(self, tensor: Tensor, reduce_op: Any) -> Tensor:
        """Reduce the tensor in place, as by "mean", "sum", "max", "min" or "product", and return
        it.
        """
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        mean = name in ("mean", "avg")
        tensor = _plain(tensor)
        if mean and not tensor.is_floating_point():
            # Lightning takes the mean of sample counts, which uneven batches make fractional.
            tensor = tensor.to(torch.get_default_dtype())
        name, count = "sum" if mean else name, self._ranks.size
        if (parts := self._if_uneven(f"a {name} over ranks", tensor)) is not None:
            tensor, count = tensor.copy_(_COMBINE[name](torch.stack(parts), 0)), len(parts)
        elif count > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, name.upper()), group=self._ranks.group)
        return tensor.div_(count) if mean else tensor

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        """Return all ranks' tensors, stacked.

        Those of unequal length are joined, as on one device.
        """
        tensor = _plain(tensor)
        if (parts := self._if_uneven("all_gather", tensor)) is None:
            gathered: Tensor = _AllGather.apply(
                tensor if sync_grads else tensor.detach(), self._ranks
            )
            return gathered
        if sync_grads and tensor.requires_grad:
            raise ValueError(
                "all_gather(sync_grads=True) needs the same shape on all ranks. Pad the tensor."
            )
        if len({part.shape for part in parts}) == 1:
            return torch.stack(parts)
        return torch.cat(parts).unsqueeze(0)

    def gather_metric_state(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        """Return each rank's tensor, as torchmetrics wants of a `dist_sync_fn`."""
        if group is not None:
            return gather_all_tensors(tensor, group)
        if (parts := self._if_uneven("a metric's sync", tensor)) is not None:
            return [part for part in parts if part.numel()] or parts
        return _gathered(tensor, self._ranks)


def _gathered(tensor: Tensor, ranks: Axis) -> list[Tensor]:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(ranks.size)]
    dist.all_gather(parts, tensor, group=ranks.group)
    return parts


class _AllGather(torch.autograd.Function):
    """Over gloo, the backward pass of torch's own fails on any group but the world."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Axis) -> Tensor:
        ctx.ranks = ranks
        return torch.stack(_gathered(tensor, ranks))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ReduceScatter.apply(grad, ctx.ranks), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: Tensor, ranks: Axis) -> Tensor:
        ctx.ranks, total = ranks, stacked.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ranks.group)
        return total[ranks.rank]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllGather.apply(grad, ctx.ranks), None


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Proxy):
        return tensor.materialize()
    return gather_whole(tensor) if is_sharded(tensor) else tensor


class _MetricSync:
    """A `dist_sync_fn` that survives `clone()`, which `process_group` does not."""

    def __init__(self, syncs: Syncs) -> None:
        self._syncs = syncs

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        return self._syncs.gather_metric_state(tensor, group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_MetricSync":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def all_unsynced_metrics() -> list[Any]:
    """Return the process's metrics that have no `dist_sync_fn`. It looks at every object."""
    metrics = (each for each in gc.get_objects() if issubclass(type(each), Metric))
    return [metric for metric in metrics if vars(metric).get("dist_sync_fn", False) is None]


def sync_metrics_over_data(owners: list[Any], syncs: Syncs) -> None:
    """Point the metrics of the model, of callbacks and in their plain containers at our gather."""
    pending, seen = list(owners), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Metric) and isinstance(value.dist_sync_fn, _MetricSync | None):
            value.dist_sync_fn = _MetricSync(syncs)
        if isinstance(value, nn.Module) or any(value is owner for owner in owners):
            children = vars(value).values()
        else:
            children = value.values() if isinstance(value, dict) else value
        for child in children:
            if isinstance(child, nn.Module) or (isinstance(child, dict | list | tuple) and child):
                pending.append(child)
            elif isinstance(value, list | tuple):
                break  # A list of other things may be a whole dataset.
