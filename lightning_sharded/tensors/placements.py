"""DTensor placements that tell the truth about a shard, also where torch has none that does."""

import functools
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.tensors.cuts import Cut, chunk_span, gather_parts
from lightning_sharded.tensors.upstream import StridedShard, as_custom_placement


def placements_for(
    cut: Cut | None, rows_over: Role | None, layout: Layout
) -> tuple[Placement, Placement]:
    """Return the placements over the ranks that shard a weight, and over tensor-parallel peers."""
    shards = 1 if rows_over is None else layout.size(rows_over)
    peers = layout.size(Role.TENSOR_PARALLEL)
    over_rows: Placement = Replicate() if rows_over is None else Shard(0)
    if cut is None:
        return over_rows, Replicate()
    if not (cut.dim == 0 and shards > 1):
        return over_rows, Shard(cut.dim) if len(cut.sections) == 1 else ShardSections(cut)
    if _is_strided_shard(cut, shards, peers):
        return StridedShard(0, split_factor=peers), Shard(0)
    return ScatteredRows(cut), ScatteredRows(cut)


@functools.lru_cache(maxsize=256)  # It visits every rank, and most weights share their cuts.
def _is_strided_shard(cut: Cut, shards: int, peers: int) -> bool:
    """Whether torch's placement for rows that are cut twice gives each rank our rows."""
    for row in range(shards):
        ours = [chunk_span(cut.length(peer, peers), row, shards)[1] for peer in range(peers)]
        torchs = [chunk_span(sum(ours), peer, peers)[1] for peer in range(peers)]
        if ours != torchs:
            return False
    return len(cut.sections) == 1


@as_custom_placement
class _NotOneChunk:
    """Code that would slice a whole tensor by such a placement gets an error, not other rows."""

    cut: Cut

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.cut == self.cut

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.cut)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.cut.dim}, sections={self.cut.sections})"

    __str__ = __repr__

    def local_span(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "This rank's part of a fused or unevenly split weight is not one chunk of it. Load "
            "whole tensors with load_state_dict on all ranks."
        )


@as_custom_placement
class ShardSections(_NotOneChunk, StridedShard):
    """A rank has its chunk of each section, as of a fused q, k and v."""

    def __init__(self, cut: Cut) -> None:
        StridedShard.__init__(self, cut.dim, split_factor=len(cut.sections))
        self.cut = cut

    def replicated(
        self, local_tensor: Tensor, mesh: DeviceMesh, mesh_dim: int, current_logical_shape: Any
    ) -> Tensor:
        """Return the whole tensor, for `DTensor.redistribute`. A collective."""
        return gather_parts(local_tensor, self.cut, mesh.get_group(mesh_dim))


class ScatteredRows(_NotOneChunk, Shard):
    """A rank has a chunk of the rows that the cut leaves its tensor-parallel rank."""

    def __init__(self, cut: Cut) -> None:
        Shard.__init__(self, 0)
        self.cut = cut
