"""Which part of a logical tensor a rank holds."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_sharded.comm.observe import Observed
from lightning_sharded.tensors.cuts import Cut, chunk_span
from lightning_sharded.tensors.upstream import local_of, with_local

PLACE = "_sharded2d_place"


class WholeProxy(Tensor):
    """A tensor with no storage, which stands for a whole parameter, gradient or view of one."""

    def as_plain(self) -> Tensor:
        """A plain copy, through which gradients flow back."""
        raise NotImplementedError

    def with_shard(self, local: Tensor) -> Tensor:
        """Another tensor that is sharded as this one is, of which this rank holds `local`."""
        raise NotImplementedError


class Piece(NamedTuple):
    """A box of a logical tensor. `values` aliases this rank's storage."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def box(self) -> tuple[slice, ...]:
        sizes = self.values.shape
        return tuple(slice(o, o + n) for o, n in zip(self.offsets, sizes, strict=True))


class Place(NamedTuple):
    """Where the local values lie, which placements cannot say for a fused weight."""

    cut: Cut | None
    boxes: list[tuple[tuple[int, ...], tuple[slice, ...]]]  # logical offsets, and local slices

    def pieces(self, local: Tensor) -> list[Piece]:
        return [Piece(offsets, local[index]) for offsets, index in self.boxes if local.numel()]


def place_of(
    shape: torch.Size, cut: Cut | None, tp: tuple[int, int], rows: tuple[int, int]
) -> Place:
    """For a tensor that `tp` cuts, and whose part's rows are then sharded. Each is (rank, size)."""
    if not shape:
        return Place(None, [((), ())])
    dim = cut.dim if cut else 0
    spans = cut.spans(*tp) if cut else [(0, shape[0])]
    first_row, row_count = chunk_span(sum(n for _, n in spans) if dim == 0 else shape[0], *rows)
    boxes, position = [], 0
    for start, length in spans:
        offsets, index = [0] * len(shape), [slice(None)] * len(shape)
        if dim == 0:
            low, high = max(position, first_row), min(position + length, first_row + row_count)
            offsets[0], index[0] = start + low - position, slice(low - first_row, high - first_row)
        else:
            low, high = position, position + length
            offsets[0], offsets[dim], index[dim] = first_row, start, slice(low, high)
        if low < high:
            boxes.append((tuple(offsets), tuple(index)))
        position += length
    return Place(cut, boxes)


def cut_of(tensor: Tensor) -> Cut | None:
    place: Place | None = getattr(tensor, PLACE, None)
    return place.cut if place else None


def placed_like(reference: Tensor, local: Tensor) -> Tensor:
    """Give `local` the logical shape and the place on the mesh that `reference` has."""
    if not isinstance(reference, DTensor):
        return local
    local = local.detach() if local.requires_grad else local
    if isinstance(reference, WholeProxy):
        return reference.with_shard(local)
    return with_local(reference, local)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this rank may hold only some pieces of the tensor."""
    return isinstance(tensor, DTensor)


def has_own_format(tensor: Tensor) -> bool:
    """Whether it is another library's tensor class with operations of its own, as torchao's are."""
    is_ours = isinstance(tensor, DTensor | WholeProxy)
    return not is_ours and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def pieces_of(tensor: Tensor) -> list[Piece]:
    """The non-empty boxes of `tensor` on this rank."""
    local = local_of(tensor).detach()
    if local.numel() == 0:
        return []
    if not isinstance(tensor, DTensor):
        return [Piece((0,) * local.ndim, local)]
    if (place := getattr(tensor, PLACE, None)) is not None:
        return place.pieces(local)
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
    return [Piece(tuple(offsets), local)]


def copies_of(tensor: Tensor, world_size: int) -> int:
    """How many ranks of the world hold the same values as this one."""
    return world_size // math.prod(group.size() for group in sharding_groups(tensor))


def sharding_groups(tensor: Tensor) -> list[dist.ProcessGroup]:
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
    """The logical tensor, on every rank. A collective."""
    local, groups = local_of(tensor), sharding_groups(tensor)
    if not groups:
        return local
    assert isinstance(tensor, DTensor)
    whole = torch.zeros(tensor.shape, dtype=local.dtype, device=tensor.device_mesh.device_type)
    return assemble(whole, pieces_of(tensor), groups).to(local.device)


def assemble(zeros: Tensor, pieces: list[Piece], groups: list[dist.ProcessGroup]) -> Tensor:
    """Fill `zeros` with the pieces of all the ranks in the groups. A collective."""
    for piece in pieces:
        zeros[piece.box] = piece.values
    # A sum of integers keeps every bit, and suits every dtype.
    bits = zeros.view(-1).view(torch.uint8 if zeros.dtype.itemsize % 4 else torch.int32)
    for group in groups:
        with Observed("gather", "a sharded tensor", group):
            dist.all_reduce(bits, group=group)
    return zeros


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
    """A new tensor placed like `reference`, with the values and the dtype of `whole`."""
    local = torch.empty_like(local_of(reference), dtype=whole.dtype, requires_grad=False)
    return fill_from_whole(placed_like(reference, local), whole)
