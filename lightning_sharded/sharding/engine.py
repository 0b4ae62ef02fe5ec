"""What follows from parameters that rest as DTensors: optimizers, gradients and state."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchmetrics import Metric
from typing_extensions import override

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.optim.step import adopt, parameters_of
from lightning_sharded.sharding.options import Engine, GradientShard
from lightning_sharded.tensors.replicas import average_gradients, broadcast_from_first
from lightning_sharded.tensors.shards import copies_of, take_share
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of


class DTensorEngine(Engine):
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__(model, mesh)
        # Held by every data-parallel rank, with the gradient averaged after each backward pass.
        self._replicated: dict[Tensor, None] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def _adopt(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Give an owner to each parameter that has none. Returns the plain ones. A collective."""
        with as_plain_tensors():
            new = [
                p for p in parameters if not isinstance(p, DTensor) and p not in self._replicated
            ]
        for parameter in new:
            if parameter.device != self.mesh.device:
                parameter.data = parameter.data.to(self.mesh.device)
        with self.mesh.own_world_collectives():
            broadcast_from_first(new, self.mesh.world.group, self.mesh.device)
        self._replicated.update(dict.fromkeys(new))
        return new

    def _average_replicated(self) -> None:
        with as_plain_tensors():
            average_gradients(list(self._replicated), self.mesh.dp.group, self.mesh.device)
            for callback in self.after_backward:
                callback()

    def before_update(self, optimizer: Optimizer) -> None:
        self.drain()
        # Callbacks may add parameters at any time.
        if late := self._adopt(parameters_of(optimizer)):
            average_gradients(late, self.mesh.dp.group, self.mesh.device)

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer, on_shards: bool) -> Iterator[None]:
        with self.writing("an optimizer step"):
            yield

    def global_loss(self, loss: Any) -> Any:
        """A line search must take the same steps on all ranks, and those of one device."""
        if not isinstance(loss, Tensor | float) or self.mesh.dp.size == 1:
            return loss
        total = torch.as_tensor(loss, dtype=torch.float64).detach().to(self.mesh.device, copy=True)
        dist.all_reduce(total, group=self.mesh.dp.group)
        total /= self.mesh.dp.size
        return total.to(loss) if isinstance(loss, Tensor) else total.item()

    @override
    @contextlib.contextmanager
    def writing(self, place: str) -> Iterator[None]:
        self.lockstep.meet(place)
        yield

    @override
    def held_elements(self) -> tuple[int, int]:
        parameters = list(self.model.parameters())
        return sum(local_of(p).numel() for p in parameters), sum(p.numel() for p in parameters)

    @override
    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        parameters = list(parameters_of(optimizer))
        if parameters and optimizer not in self._optimizers:
            self._adopt(parameters)
            self._optimizers.add(optimizer)
            adopt(optimizer, self)

    @override
    def gradient_shards(self, parameters: Iterable[Tensor]) -> list[GradientShard]:
        world_size = self.mesh.layout.world_size
        with as_plain_tensors():
            return [
                GradientShard(p, local_of(p.grad), copies_of(p.grad, world_size))
                for p in parameters
                if p.grad is not None
            ]

    @override
    def model_state(self) -> dict[str, Any]:
        self.drain()
        return self.model.state_dict()

    @override
    def share_of(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return take_share(parameter, whole)

    @override
    def load_model_state(self, state: Mapping[str, Any], strict: bool) -> None:
        self.drain()
        self.model.load_state_dict(state, strict=strict)

    @override
    def optimizer_parameters(self, optimizer: Optimizer) -> list[list[Tensor]]:
        return [list(group["params"]) for group in optimizer.param_groups]

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    @override
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    if next(module.parameters(), None) is None:
        module.to(device)  # also moves what is no buffer, such as a metric's state
        return
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if buffer.device != device:
            setattr(module, name, buffer.to(device))
    if isinstance(module, Metric):
        module.to(device)
    for child in module.children():
        move_all_but_parameters(child, device)
