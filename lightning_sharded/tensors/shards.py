"""Functions for any tensor: one of ours, a DTensor of the user's own, or a plain one."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_sharded.tensors.cuts import Cut, chunk_span
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.sharding import Piece, Sharding
from lightning_sharded.tensors.upstream import local_of, with_local

SHARES_MEMORY_WITH = "_sharded2d_shares_memory_with"


def sharding_of(tensor: Tensor) -> Sharding | None:
    """Return the sharding of a parameter, gradient or state that we have sharded, or else None."""
    return getattr(tensor, "_sharded2d_sharding", None)


def cut_of(tensor: Tensor) -> Cut | None:
    """Return how tensor parallelism splits the tensor, or None if it does not."""
    sharding = sharding_of(tensor)
    return sharding.cut if sharding else None


def placed_like(reference: Tensor, local: Tensor) -> Tensor:
    """Give `local` the logical shape and the place on the mesh that `reference` has."""
    if not isinstance(reference, DTensor):
        return local
    local = local.detach() if local.requires_grad else local
    if isinstance(reference, LazyTensor):
        return reference.with_shard(local)  # type: ignore[attr-defined]
    return with_local(reference, local)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this rank may hold only some pieces of the tensor."""
    return isinstance(tensor, DTensor)


def has_own_format(tensor: Tensor) -> bool:
    """Whether it is another library's tensor class with operations of its own, as torchao's are."""
    if type(tensor).__name__ == "Int8Params":  # bitsandbytes' layer keeps a second reference.
        return True
    is_ours = isinstance(tensor, DTensor | LazyTensor)
    return not is_ours and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def shares_memory_with(parameter: Tensor) -> str | None:
    """Return the name of another tensor in the parameter's memory, if start-up has found one."""
    return vars(parameter).get(SHARES_MEMORY_WITH)


def stays_whole(parameter: Tensor) -> bool:
    """Whether every rank keeps the parameter as it is, since it cannot be sharded."""
    return has_own_format(parameter) or shares_memory_with(parameter) is not None


def pieces_of(tensor: Tensor) -> list[Piece]:
    """Return the non-empty boxes of `tensor` on this rank."""
    local = local_of(tensor).detach()
    if local.numel() == 0:
        return []
    if not isinstance(tensor, DTensor):
        return [Piece((0,) * local.ndim, local)]
    if (sharding := sharding_of(tensor)) is not None:
        return sharding.pieces(local)
    return [Piece(_offsets_by_placements(tensor, local), local)]


def _offsets_by_placements(tensor: DTensor, local: Tensor) -> tuple[int, ...]:
    """For a DTensor that the user's own code has made."""
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    # FSDP2 shards what TP has already split, and marks that with a strided placement.
    cuts = sorted(enumerate(tensor.placements), key=lambda cut: type(cut[1]) is not Shard)
    for mesh_dim, placement in cuts:
        if placement.is_partial():
            raise ValueError("A DTensor with a Partial placement holds no box of its values.")
        if isinstance(placement, Replicate):
            continue
        dim: int = placement.dim  # type: ignore[attr-defined]
        mesh = tensor.device_mesh
        start, sizes[dim] = chunk_span(
            sizes[dim], mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim)
        )
        offsets[dim] += start
    if tuple(sizes) != local.shape:
        raise ValueError(f"Cannot locate a shard of {tuple(local.shape)} in {tensor.placements}.")
    return tuple(offsets)


def copies_of(tensor: Tensor, world_size: int) -> int:
    """Return how many ranks of the world hold the same values as this one."""
    return world_size // math.prod(group.size() for group in sharding_groups(tensor))


def sharding_groups(tensor: Tensor) -> list[dist.ProcessGroup]:
    """Return the groups whose ranks hold other parts of the tensor."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    return [
        mesh.get_group(dim)
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and mesh.size(dim) > 1
    ]


@torch.no_grad()
def gather_whole(tensor: Tensor) -> Tensor:
    """Return the logical tensor, on every rank. A collective."""
    local = local_of(tensor)
    if not sharding_groups(tensor):
        return local
    assert isinstance(tensor, DTensor)
    if (gather := getattr(tensor, "_sharded2d_gather", None)) is not None:
        whole: Tensor = gather()
    else:  # The user has made it, so torch knows its placements.
        whole = with_local(tensor, local.to(tensor.device_mesh.device_type)).full_tensor()
    return whole.to(local.device)


@torch.no_grad()
def fill_from_whole(target: Tensor, whole: Tensor) -> Tensor:
    """Copy this rank's boxes out of `whole`, which may be lazy or mapped: nothing else is read."""
    for piece in pieces_of(target):
        if hasattr(whole, "read_into"):
            whole.read_into(piece.values, piece.offsets)
        else:
            piece.values.copy_(whole[piece.box])
    return target


def take_share(reference: Tensor, whole: Tensor) -> Tensor:
    """Return a new tensor placed like `reference`, with the values and the dtype of `whole`."""
    local = torch.empty_like(local_of(reference), dtype=whole.dtype, requires_grad=False)
    return fill_from_whole(placed_like(reference, local), whole)
