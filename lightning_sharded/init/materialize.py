"""Where the weights' first values come from."""

import os
import zlib
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharded.comm.agreement import share_errors, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init import deferred
from lightning_sharded.init.mapped import FileTensor
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.tensors.cuts import chunk_span, padded_to
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.replicas import broadcast_from_first


def prepare_values(model: nn.Module, dtype: torch.dtype | None, loaded: Collection[str]) -> None:
    """Take the model off the meta device, and arrange for a cast to `dtype` to copy nothing.

    `loaded` names what a checkpoint is about to fill, which needs no initializer.
    """
    initialize_meta(model, loaded)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, LazyTensor):  # as `weight.detach()` of a deferred weight
                setattr(module, name, buffer.materialize())
    for tensor in (*model.parameters(), *model.buffers()):
        deferred.replace_placeholder(tensor)
    for parameter in model.parameters():
        if dtype and parameter.is_floating_point() and parameter.dtype != dtype:
            deferred.cast_later(parameter, dtype)


def first_ranks_values(mesh: Mesh, parameter: nn.Parameter) -> Tensor:
    """Return rank 0's values of the parameter on all ranks.

    If all have it from one file, each reads a share. Otherwise rank 0 alone makes or reads it.
    """
    source = deferred.only_source_of(parameter)
    stored = source if isinstance(source, FileTensor) else None
    identity = 0 if stored is None else 1 + zlib.crc32(os.fsencode(stored.identity))
    if values_agree(identity, mesh.world.control) and stored is not None:
        deferred.forget(parameter)
        return _read_together(mesh, stored, parameter.dtype)

    def make() -> Tensor:
        if mesh.world.rank == 0:
            return deferred.values_of(parameter).to(mesh.device)
        return torch.empty(parameter.shape, dtype=parameter.dtype, device=mesh.device)

    values = share_errors(make, mesh.world.control)
    deferred.forget(parameter)
    broadcast_from_first([values], mesh.world.group, mesh.device)
    return values


def _read_together(mesh: Mesh, stored: FileTensor, dtype: torch.dtype) -> Tensor:
    """The shares arrive in one tensor: a list of them would cost time for each rank and weight."""
    world, elements = mesh.world, stored.shape.numel()
    span = chunk_span(elements, world.rank, world.size)
    share = share_errors(lambda: stored.read(*span).to(mesh.device, dtype), world.control)
    _, longest = chunk_span(elements, 0, world.size)
    shares = share.new_empty(world.size * longest)
    # torch 2.13 renamed it.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    all_gather(shares, padded_to(share, 0, longest), world.group)
    # A weight that is kept whole must not have the padding in its storage.
    whole = shares if len(shares) == elements else shares[:elements].clone()
    return whole.view(stored.shape)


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
