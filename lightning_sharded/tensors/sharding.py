"""How one tensor is divided among the ranks."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Placement

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.tensors.cuts import Cut, chunk_span
from lightning_sharded.tensors.placements import placements_for
from lightning_sharded.tensors.shards import Place, assemble, place_of
from lightning_sharded.tensors.whole.upstream import DTensorSpec, dtensor_spec


@dataclass(frozen=True)
class Sharding:
    """Tensor parallelism makes the `cut`. With `by_rows`, each part's rows are then sharded."""

    mesh: Mesh
    shape: torch.Size
    cut: Cut | None = None
    by_rows: bool = False
    _by_dtype: dict[torch.dtype, Tensor] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def groups(self) -> list[dist.ProcessGroup]:
        """Those whose ranks hold other parts. With none, every rank holds the whole tensor."""
        axes = [self.mesh.shard] * self.by_rows + [self.mesh.tp] * (self.cut is not None)
        return [axis.group for axis in axes if axis.size > 1]

    @cached_property
    def place(self) -> Place:
        return self.place_at(self.mesh.world.rank)

    def _position(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """A rank's index and the number of ranks, for the cut and for the rows."""
        layout = self.mesh.layout
        rows = (rank // layout.tp % layout.shards, layout.shards) if self.by_rows else (0, 1)
        return (rank % layout.tp, layout.tp), rows

    def place_at(self, rank: int) -> Place:
        return place_of(self.shape, self.cut, *self._position(rank))

    def local_shape_at(self, rank: int) -> list[int]:
        shape, (tp, rows) = list(self.shape), self._position(rank)
        if self.cut is not None:
            shape[self.cut.dim] = self.cut.length(*tp)
        if self.by_rows:
            shape[0] = chunk_span(shape[0], *rows)[1]
        return shape

    def holders_for(self, reader: int) -> list[int]:
        """The ranks nearest to `reader`, itself included, that hold each part once."""
        tp, shards = self.mesh.layout.tp, self.mesh.layout.shards
        row, column = divmod(reader, tp)
        first_row = row - row % shards
        rows = range(first_row, first_row + shards) if self.by_rows else [row]
        columns = range(tp) if self.cut else [column]
        return [r * tp + c for r in rows for c in columns]

    def template(self, dtype: torch.dtype) -> Tensor:
        """The whole tensor on the meta device."""
        if dtype not in self._by_dtype:
            with torch.inference_mode(False):
                self._by_dtype[dtype] = torch.empty(self.shape, dtype=dtype, device="meta")
        return self._by_dtype[dtype]

    def share_of(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part."""
        local = whole.new_empty(self.local_shape_at(self.mesh.world.rank))
        self.fill(local, whole)
        return local

    def fill(self, local: Tensor, whole: Tensor) -> None:
        for piece in self.place.pieces(local):
            piece.values.copy_(whole[piece.box])

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor, on the mesh's device. A collective."""
        zeros = torch.zeros(self.shape, dtype=local.dtype, device=self.mesh.device)
        return assemble(zeros, self.place.pieces(local), self.groups)

    def spec(self, dtype: torch.dtype) -> DTensorSpec:
        return dtensor_spec(self.mesh.weight_mesh, self._placements, self.template(dtype))

    @cached_property
    def _placements(self) -> tuple[Placement, Placement]:
        return placements_for(self.cut, self.by_rows, self.mesh.layout)
