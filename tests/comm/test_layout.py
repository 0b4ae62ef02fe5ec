"""Which ranks play each role."""

import pytest

from lightning_sharded.comm.layout import Layout, Role


def test_groups_of_two_replicas_of_2x2():
    layout = Layout(dp=4, tp=2, replicas=2)
    peers, others = [[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert {role: layout.groups(role) for role in Role} == {
        Role.DISTINCT_BATCHES: others,
        Role.GRADIENT_AVERAGE: others,
        Role.SAME_BATCH: peers,
        Role.TENSOR_PARALLEL: peers,
        Role.WEIGHT_SHARDS: [[0, 2], [1, 3], [4, 6], [5, 7]],
        Role.WEIGHT_REPLICAS: [[0, 4], [1, 5], [2, 6], [3, 7]],
    }


@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(3, 2), Layout(6, 4, 3)], ids=str)
def test_each_rank_is_at_its_index_in_its_group(layout):
    for role in Role:
        for rank in range(layout.world_size):
            members = layout.members(role, rank)
            assert (len(members), members[layout.index(role, rank)]) == (layout.size(role), rank)
