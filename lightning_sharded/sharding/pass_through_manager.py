"""The manager of a model that needs no sharding from us: it did its own, or has one rank."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Among, Lockstep
from lightning_sharded.comm.mesh import DATA_PARALLEL, TENSOR_PARALLEL, Mesh
from lightning_sharded.sharding.manager import ParameterManager, move_all_but_parameters
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.tensors.replicas import broadcast_from_first


class PassThroughManager(ParameterManager):
    """Leaves the parameters as they are, and only keeps their copies and gradients equal."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        lockstep: Lockstep,
        after_backward: Callable[[bool], None],
    ) -> None:
        super().__init__(model, mesh, lockstep, after_backward)
        self._fsdp_modules = [m for m in model.modules() if isinstance(m, FSDPModule)]
        self._on_mesh = [p for p in model.parameters() if isinstance(p, DTensor)]
        self._backward_is_ours = False
        for parameter in self._on_mesh:
            self._equalize_copies(parameter)
        broadcast_from_first(model.buffers(), mesh.world.group, mesh.device)

    def _equalize_copies(self, parameter: DTensor) -> None:
        own_mesh, device = parameter.device_mesh, self.mesh.device
        for dim, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                broadcast_from_first([parameter], own_mesh.get_group(dim), device)
        names = own_mesh.mesh_dim_names or ()
        if names == (TENSOR_PARALLEL,):
            broadcast_from_first([parameter], self.mesh.gradient_average.group, device)
            self._replicated[parameter] = None
        elif names == (DATA_PARALLEL,):
            broadcast_from_first([parameter], self.mesh.tensor_parallel.group, device)

    @override
    def attach(self, options: EngineOptions, training: bool) -> None:
        self.drain()
        self.adopt_parameters(self.model.parameters())
        if self._on_mesh:
            move_all_but_parameters(self.model, self.mesh.device)
        else:
            self.model.to(self.mesh.device)

    @override
    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self.lockstep.barrier(Label.BACKWARD_START, among=Among.DATA)
        yield
        self.lockstep.barrier(Label.BACKWARD_END, among=Among.DATA)
        self._complete_gradients()
        self._backward_is_ours = True

    def _complete_gradients(self) -> None:
        for parameter in self._on_mesh:
            grad = parameter.grad
            if isinstance(grad, DTensor) and grad.placements != parameter.placements:
                with torch.no_grad():  # as after SequenceParallel, which leaves a partial sum
                    parameter.grad = grad.redistribute(placements=parameter.placements)
        self._average_replicated()
        self._equalize_unsplit(p for p in self.model.parameters() if _is_unsplit(p))

    @override
    def before_update(self, parameters: Iterable[Tensor]) -> None:
        super().before_update(parameters)
        if not self._backward_is_ours:  # The user called loss.backward() directly.
            self._complete_gradients()
        self._backward_is_ours = False

    @override
    def drain(self, keeps_frozen: bool = False) -> None:
        for module in self._fsdp_modules:
            module.reshard()


def _is_unsplit(parameter: Tensor) -> bool:
    """Whether the tensor-parallel peers hold the same values of it."""
    if not isinstance(parameter, DTensor):
        return True
    placements = zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements, strict=False)
    is_ours = set(parameter.device_mesh.mesh_dim_names or [None]) <= {
        DATA_PARALLEL,
        TENSOR_PARALLEL,
    }
    return is_ours and all(p.is_replicate() for name, p in placements if name == TENSOR_PARALLEL)
