"""Where shards lie, with no process group."""

import itertools

import pytest
import torch

from lightning_sharded.comm.layout import REPLICAS_OF, Layout
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding

CUTS = (None, Cut(0, (7,)), Cut(0, (3, 2, 2)), Cut(1, (5,)), Cut(1, (2, 3)))


@pytest.mark.parametrize("layout", [Layout(1, 2), Layout(3, 2), Layout(4, 3, 2)], ids=str)
def test_the_shards_of_the_holders_cover_the_tensor_once(layout):
    whole = torch.arange(1.0, 36.0).view(7, 5)
    for cut, rows_over, rank in itertools.product(
        CUTS, (None, *REPLICAS_OF), range(layout.world_size)
    ):
        sharding, total = Sharding(layout, rank, whole.shape, cut, rows_over), torch.zeros(7, 5)
        assert rank in sharding.holders()
        for holder in map(sharding.at, sharding.holders()):
            shard = holder.share_of(whole)
            assert sum(piece.values.numel() for piece in holder.pieces(shard)) == shard.numel()
            for piece in holder.pieces(shard):
                total[piece.box] += piece.values
        assert torch.equal(total, whole)
