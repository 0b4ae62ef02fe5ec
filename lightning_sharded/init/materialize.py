"""Where the weights' first values come from."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from lightning_sharded.comm.agreement import share_errors
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init import deferred
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.tensors.replicas import broadcast_from_first


def prepare_values(model: nn.Module, dtype: torch.dtype | None, loaded: Collection[str]) -> None:
    """Take the model off the meta device, and arrange for a cast to `dtype` to copy nothing.

    `loaded` names what a checkpoint is about to fill, which needs no initializer.
    """
    initialize_meta(model, loaded)
    for parameter in model.parameters():
        if dtype and parameter.is_floating_point() and parameter.dtype != dtype:
            deferred.cast_later(parameter, dtype)


def first_ranks_values(mesh: Mesh, parameter: nn.Parameter) -> Tensor:
    """Return rank 0's values of the parameter on all ranks. No other makes or reads its own."""

    def make() -> Tensor:
        if mesh.world.rank == 0:
            return deferred.values_of(parameter).to(mesh.device)
        return torch.empty(parameter.shape, dtype=parameter.dtype, device=mesh.device)

    values = share_errors(make, mesh.world.control)
    deferred.forget(parameter)
    broadcast_from_first([values], mesh.world.group, mesh.device)
    return values


def materialize_in_place(model: nn.Module, device: torch.device) -> None:
    """Initialize a model that has already made DTensors of its meta parameters."""
    holders = {
        name: module
        for name, module in model.named_modules()
        if any(t.is_meta for t in (*module.parameters(False), *module.buffers(False)))
    }
    for name, module in holders.items():
        if not hasattr(module, "reset_parameters"):
            raise ValueError(
                f"{name or type(model).__name__} is on the meta device and has no "
                "reset_parameters() to give it values. Add that method, or build it on the CPU."
            )
    if not holders:
        return
    ties = [(n, id(p)) for n, p in model.named_parameters(remove_duplicate=False)]
    for module in holders.values():
        module.to_empty(device=device, recurse=False)
    firsts: dict[int, str] = {}
    for name, identity in ties:
        if (first := firsts.setdefault(identity, name)) != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
    for module in holders.values():
        module.reset_parameters()
