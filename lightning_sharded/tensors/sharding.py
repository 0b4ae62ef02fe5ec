"""Where a rank's shard lies in its whole tensor."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Placement

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.observe import Observed
from lightning_sharded.tensors.cuts import Cut, chunk_span, gather_parts
from lightning_sharded.tensors.placements import placements_for
from lightning_sharded.tensors.upstream import DTensorSpec, dtensor_spec


class Piece(NamedTuple):
    """A box of a logical tensor. `values` aliases this rank's storage."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def box(self) -> tuple[slice, ...]:
        """The index of this piece in the whole tensor."""
        sizes = self.values.shape
        return tuple(slice(o, o + n) for o, n in zip(self.offsets, sizes, strict=True))


@lru_cache(maxsize=2**16)
def _first_holder(layout: Layout, roles: tuple[Role, ...], rank: int) -> int:
    for role in roles:
        rank = layout.members(role, rank)[0]
    return rank


@dataclass(frozen=True)
class Sharding:
    """How one tensor is divided, as one rank sees it.

    Tensor parallelism makes the `cut`. The rows of each part are then sharded over the ranks of
    the role `rows_over`, if there is one.

    DTensor placements, checkpoint chunks and memory estimates are all derived from this.
    """

    layout: Layout
    rank: int
    shape: torch.Size
    cut: Cut | None = None
    rows_over: Role | None = None

    @staticmethod
    def whole(mesh: Mesh, shape: torch.Size) -> "Sharding":
        """Return the sharding of a tensor that every rank holds whole."""
        return Sharding(mesh.layout, mesh.world.rank, shape)

    def at(self, rank: int) -> "Sharding":
        """Return the same tensor's sharding, as another rank sees it."""
        return replace(self, rank=rank)

    @cached_property
    def roles(self) -> list[Role]:
        """The groups whose ranks hold other parts. With none, every rank holds the whole tensor."""
        roles = self.rows_over, None if self.cut is None else Role.TENSOR_PARALLEL
        return [role for role in roles if role is not None and self.layout.size(role) > 1]

    def holders(self) -> list[int]:
        """Return the ranks nearest to this one, itself included, that hold each part once."""
        ranks = [self.rank]
        for role in self.roles:
            ranks = [member for rank in ranks for member in self.layout.members(role, rank)]
        return ranks

    def is_same_copy(self, rank: int) -> bool:
        """Whether that rank is among the `holders`."""
        return _first_holder(self.layout, tuple(self.roles), rank) == _first_holder(
            self.layout, tuple(self.roles), self.rank
        )

    def _position(self, role: Role | None) -> tuple[int, int]:
        """This rank's index among those that divide the tensor in this role, and their number."""
        if role is None or role not in self.roles:
            return 0, 1
        return self.layout.index(role, self.rank), self.layout.size(role)

    def _spans(self) -> tuple[int, list[tuple[int, int]], tuple[int, int]]:
        """The cut dimension, the part's spans along it, and the span of the part's rows."""
        cut = self.cut or Cut(0, (self.shape[0],))
        spans = cut.spans(*self._position(Role.TENSOR_PARALLEL))
        rows = sum(length for _, length in spans) if cut.dim == 0 else self.shape[0]
        return cut.dim, spans, chunk_span(rows, *self._position(self.rows_over))

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard."""
        shape = list(self.shape)
        if shape:
            dim, spans, (_, row_count) = self._spans()
            shape[dim] = sum(length for _, length in spans)
            shape[0] = row_count
        return tuple(shape)

    @cached_property
    def boxes(self) -> list[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """For each box of the shard: its offsets in the whole tensor, and its local index."""
        if not self.shape:
            return [((), ())]
        dim, spans, (first_row, row_count) = self._spans()
        boxes, position = [], 0  # `position` counts along the tensor-parallel part.
        for start, length in spans:
            offsets, index = [0] * len(self.shape), [slice(None)] * len(self.shape)
            low, high = position, position + length
            if dim == 0:
                low, high = max(low, first_row), min(high, first_row + row_count)
                offsets[0] = start + low - position
                index[0] = slice(low - first_row, high - first_row)
            else:
                offsets[0], offsets[dim] = first_row, start
                index[dim] = slice(low, high)
            if low < high:
                boxes.append((tuple(offsets), tuple(index)))
            position += length
        return boxes

    def pieces(self, local: Tensor) -> list[Piece]:
        """Return the boxes of the whole tensor that the shard `local` holds, as views of it."""
        if not local.numel():
            return []
        return [Piece(offsets, local[index]) for offsets, index in self.boxes]

    def share_of(self, whole: Tensor) -> Tensor:
        """Return a copy of this rank's shard of `whole`."""
        local = whole.new_empty(self.local_shape)
        self.fill(local, whole)
        return local

    def fill(self, local: Tensor, whole: Tensor) -> None:
        """Copy this rank's shard of `whole` into `local`."""
        for piece in self.pieces(local):
            piece.values.copy_(whole[piece.box])

    def groups(self, mesh: Mesh) -> list[dist.ProcessGroup]:
        """Return the process groups of the `roles`."""
        return [mesh.axis(role).group for role in self.roles]

    def gather(self, local: Tensor, mesh: Mesh) -> Tensor:
        """Return the whole tensor, on the mesh's device. A collective."""
        own = local.to(mesh.device, copy=not self.roles)  # A gather makes a new tensor anyway.
        # As bytes, since NCCL lacks some dtypes.
        gathered = own.contiguous().unsqueeze(-1).view(torch.uint8)
        for cut, group in zip(self._cuts_to_undo, self.groups(mesh), strict=True):
            with Observed("gather", "a sharded tensor", group):
                gathered = gather_parts(gathered, cut, group)
        return gathered.view(local.dtype).squeeze(-1)

    @cached_property
    def _cuts_to_undo(self) -> list[Cut]:
        """For each of the `roles`, how its ranks divide what they have together."""
        part_rows = replace(self, rows_over=None).local_shape[:1]
        cuts = {self.rows_over: Cut(0, part_rows), Role.TENSOR_PARALLEL: self.cut}
        return [cut for role in self.roles if (cut := cuts[role]) is not None]

    def spec(self, dtype: torch.dtype, mesh: Mesh) -> DTensorSpec:
        """Return what a DTensor needs to know of the tensor."""
        device_mesh = mesh.weight_mesh(self.rows_over or Role.WEIGHT_SHARDS)
        return dtensor_spec(device_mesh, self._placements, self.template(dtype))

    @cached_property
    def _placements(self) -> tuple[Placement, Placement]:
        return placements_for(self.cut, self.rows_over, self.layout)

    def template(self, dtype: torch.dtype) -> Tensor:
        """Return the whole tensor on the meta device."""
        if dtype not in self._templates:
            with torch.inference_mode(False):
                self._templates[dtype] = torch.empty(self.shape, dtype=dtype, device="meta")
        return self._templates[dtype]

    @cached_property
    def _templates(self) -> dict[torch.dtype, Tensor]:
        return {}
