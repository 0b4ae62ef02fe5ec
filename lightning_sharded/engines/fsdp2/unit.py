"""Parameters that are gathered, used and reduced together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from lightning_sharded.engines.fsdp2 import upstream
from lightning_sharded.engines.fsdp2.gloo import DirectAllGather, DirectReduceScatter
from lightning_sharded.mesh import DATA_PARALLEL, Mesh
from lightning_sharded.shards import placed_like
from lightning_sharded.upstream import as_plain_tensors, local_of, version_of


@dataclass(eq=False)
class Weight:
    """One parameter: the DTensor that rests on the module, and the plain tensor that computes."""

    name: str
    at_rest: Tensor
    at_work: Tensor  # this TP rank's part, whole over the data-parallel group
    shard: Tensor  # the storage of `at_rest`
    split_dim: int | None
    unit: "Unit | None"  # None for a weight that every data-parallel rank holds


class WorkingParameter(nn.Parameter):
    """Notes the use of `.data`, through which a layer can write without a trace."""

    may_be_written = False

    @property
    def data(self) -> Tensor:
        self.may_be_written = True
        values: Tensor = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return values

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError("A sharded weight cannot change its shape.")
        self.data.copy_(values)  # Other storage would cut it off from its shard.


class State(Enum):
    SHARDED = auto()
    IN_FLIGHT = auto()
    GATHERED = auto()


class Holder(nn.Module):
    """Stands in for the user's modules, whose classes and hooks FSDP2 would otherwise change."""

    def forward(self, *_: Tensor) -> None:
        pass


class Unit:
    """An FSDP2 parameter group. We drive it, so that it never depends on who calls whom."""

    def __init__(
        self, index: int, parameters: Sequence[Tensor], mesh: Mesh, dtype: torch.dtype | None
    ) -> None:
        self.index = index
        self.state = State.SHARDED
        self.callers = 0  # forward calls in progress
        self.holds = 0  # backward passes, in progress or to come, that need the weights
        self.lowers_precision = dtype is not None
        self.visit: Any = None  # that of the forward call in progress
        self._handle: Any = None
        self._dp = mesh.dp

        holder = Holder()
        for position, parameter in enumerate(parameters):
            holder.register_parameter(
                str(position), nn.Parameter(parameter, parameter.requires_grad)
            )
        policy = MixedPrecisionPolicy(
            dtype, torch.promote_types(parameters[0].dtype, torch.float32)
        )
        self.holder: FSDPModule = fully_shard(
            holder, mesh=mesh.device_mesh[DATA_PARALLEL], mp_policy=policy
        )
        self.holder.set_reshard_after_backward(False)
        if mesh.device.type == "cpu" and dist.get_backend(mesh.dp.group) == "gloo":
            self.holder.set_custom_all_gather(DirectAllGather())
            self.holder.set_custom_reduce_scatter(DirectReduceScatter())
        upstream.gather_as_local_tensors(self.holder)
        self.at_rest: list[Tensor] = list(holder.parameters())
        self.at_work: list[Tensor] = []

    def create_gathered_parameters(self) -> None:
        """FSDP2 makes them in the first gather, and autograd may need them before any call."""
        self.finish_gather()
        self.at_work = list(upstream.gathered_parameters(self.holder))
        for parameter in self.at_work:
            parameter.__class__ = WorkingParameter
        self.gathered_bytes = sum(p.numel() * p.element_size() for p in self.at_work)
        self.release()

    def start_gather(self) -> None:
        if self.state is State.SHARDED:
            with as_plain_tensors(), torch.inference_mode(False):
                self._handle = self.holder.unshard(async_op=True)
            self.state = State.IN_FLIGHT

    def finish_gather(self) -> None:
        self.start_gather()
        if self.state is State.IN_FLIGHT:
            # Buffers made under inference mode could never be trained with.
            with as_plain_tensors(), torch.inference_mode(False):
                self._handle.wait()
            self.state, self._handle = State.GATHERED, None

    def release(self) -> None:
        if self.state is not State.SHARDED:
            self.finish_gather()  # A gather left in flight would later serve stale weights.
            self.holder.reshard()
            self.state = State.SHARDED

    @torch.no_grad()
    def keep_writes(self, versions: Sequence[int]) -> None:
        """Copy to the shards what a forward wrote to the gathered weights, as a clamp does."""
        for at_rest, at_work, version in zip(self.at_rest, self.at_work, versions, strict=True):
            if vars(at_work).pop("may_be_written", False) or version_of(at_work) != version:
                shard = local_of(at_rest).detach()
                start = math.ceil(len(at_work) / self._dp.size) * self._dp.rank
                own = at_work[start : start + len(shard)]
                shard.copy_(torch.where(own == shard.to(own.dtype), shard, own))

    def gradient_mask(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.at_work]

    def reduce_gradients(self, mask: Sequence[bool]) -> None:
        """Those in `mask`, which must be the same on all ranks; zeros stand in for missing ones."""
        for parameter, wanted in zip(self.at_work, mask, strict=True):
            if wanted and parameter.grad is None:
                parameter.grad = torch.zeros(
                    parameter.shape, dtype=parameter.dtype, device=parameter.device
                )
        with as_plain_tensors(), torch.inference_mode(False):
            upstream.reduce_gradients(self.holder)


def local_working_copy(at_rest: Tensor, on_gradient: Callable[[], None]) -> Tensor:
    """A plain alias of a parameter that needs no gather. Its gradient lands on the parameter."""
    at_work = WorkingParameter(local_of(at_rest).detach(), requires_grad=False)
    if not (at_work.is_floating_point() or at_work.is_complex()):
        return at_work

    def deliver(leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        assert grad is not None
        with as_plain_tensors(), torch.no_grad():
            if at_rest.grad is None:
                at_rest.grad = placed_like(at_rest, grad.detach())
            else:
                local_of(at_rest.grad).add_(grad)
        on_gradient()

    at_work.requires_grad_().register_post_accumulate_grad_hook(deliver)
    return at_work
