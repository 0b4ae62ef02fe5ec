"""The values of weights, for their own layers and for code anywhere else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.cuts import gather_parts
from lightning_sharded.engines.sharded.logical import LogicalTensor
from lightning_sharded.engines.sharded.unit import Weight
from lightning_sharded.engines.sharded.views import Views
from lightning_sharded.inflight.lockstep import Lockstep, Need
from lightning_sharded.mesh import Mesh
from lightning_sharded.shards import gather_whole
from lightning_sharded.upstream import as_plain_tensors, local_of, share_gradient_hooks

USING_VALUES = "a use of a sharded tensor's values"


class _WithGradient(torch.autograd.Function):
    """Gives gathered values a way back to the working tensor, which may have no storage now."""

    @staticmethod
    def forward(
        ctx: Any, at_work: Tensor, values: list[Tensor], back: Callable[..., Any]
    ) -> Tensor:
        ctx.back = back
        return values[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


class Reader:
    """The Keeper of one model's LogicalTensors."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep) -> None:
        self.weights: Sequence[Weight] = []
        self.views = Views()
        self.reads = 0
        self.on_gradient: Callable[[], None] = lambda: None
        self._mesh, self._lockstep = mesh, lockstep

    def working_tensor(self, weight: Weight) -> Tensor:
        """What the weight's own layer computes with."""
        with as_plain_tensors():
            at_work = self._synced(weight)
            rounded = weight.unit is not None and weight.unit.lowers_precision
            if rounded and not torch.is_autocast_enabled(self._mesh.device.type):
                assert isinstance(weight.at_rest, LogicalTensor)
                return self._own_part(weight, self.read(weight.at_rest))
        return at_work

    def read(self, tensor: LogicalTensor) -> Tensor:
        self.views.carry_back()
        self.reads += 1
        index = tensor.weight_index
        if index is None:
            self.before_collective(tensor)
            return gather_whole(tensor)
        weight = self.weights[index]
        differentiable = torch.is_grad_enabled() and tensor.requires_grad
        if weight.unit is None and weight.cut is None:
            return self._synced(weight) if differentiable else weight.shard.detach()
        if weight.cut is not None:
            self._lockstep.meet_peers(USING_VALUES)
        if weight.unit is not None:
            self._lockstep.ask(Need.READ, index)
        whole = gather_whole(tensor)
        if whole is local_of(tensor):
            self.expose_shard(tensor)
        if self._lockstep.in_step:  # An offloaded weight is about to meet activations.
            whole = whole.to(self._mesh.device)
        if not differentiable:
            return whole

        def back(grad: Tensor) -> Tensor:
            self.on_gradient()
            return self._own_part(weight, grad).to(self._mesh.device)

        tracked: Tensor = _WithGradient.apply(self._synced(weight), [whole], back)
        return tracked

    def expose_shard(self, tensor: LogicalTensor) -> None:
        if tensor.weight_index is not None and (unit := self.weights[tensor.weight_index].unit):
            unit.mark_outdated()

    def leaf_of(self, tensor: LogicalTensor) -> Tensor:
        index = tensor.weight_index
        return tensor if index is None else self._synced(self.weights[index])

    def whole_gradient(self, tensor: LogicalTensor, grad: Tensor) -> Tensor:
        """Of this data-parallel rank's own batch, as under DDP."""
        tp, grad = self._mesh.tp, grad.to(tensor.dtype).contiguous()
        if tp.size == 1 or tensor.weight_index is None:
            return grad
        if grad.requires_grad:
            raise RuntimeError(
                "autograd.grad of a weight with create_graph=True needs tensor_parallel_size=1."
            )
        if (cut := self.weights[tensor.weight_index].cut) is None:
            dist.all_reduce(grad := grad / tp.size, group=tp.group)
            return grad
        return gather_parts(grad, cut, tp.group)

    def serve(self, index: int) -> None:
        with as_plain_tensors():
            gather_whole(self.weights[index].at_rest)

    def before_collective(self, tensor: DTensor) -> None:
        if not tensor.placements[0].is_replicate():
            self._lockstep.meet(USING_VALUES)
        elif not tensor.placements[1].is_replicate():
            self._lockstep.meet_peers(USING_VALUES)

    def _synced(self, weight: Weight) -> Tensor:
        at_rest, at_work = weight.at_rest, weight.at_work
        if at_work.requires_grad != at_rest.requires_grad:  # as after toggle_optimizer
            at_work.requires_grad_(at_rest.requires_grad)
        share_gradient_hooks(at_rest, at_work)
        return at_work

    def _own_part(self, weight: Weight, whole: Tensor) -> Tensor:
        tp = self._mesh.tp
        return whole if weight.cut is None else weight.cut.part(whole, tp.rank, tp.size)
