"""Parameters that are gathered, used and reduced together."""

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
from lightning_sharded.upstream import as_plain_tensors, local_of


@dataclass(eq=False)
class Weight:
    """One parameter: the DTensor that rests on the module, and the plain tensor that computes."""

    name: str
    at_rest: Tensor
    at_work: Tensor  # this TP rank's part, whole over the data-parallel group
    shard: Tensor  # the storage of `at_rest`
    split_dim: int | None
    unit: "Unit | None"  # None for a weight that every data-parallel rank holds


class State(Enum):
    SHARDED = auto()
    IN_FLIGHT = auto()
    GATHERED = auto()


class Holder(nn.Module):
    """Stands in for the user's modules, whose classes and hooks FSDP2 would otherwise change."""

    def forward(self) -> None:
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
        self._handle: Any = None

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
    at_work = local_of(at_rest).detach()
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
