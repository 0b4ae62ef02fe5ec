"""Which ranks play each role."""

import pytest

from lightning_sharded.comm.layout import Layout, Role, resolve_layout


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
        Role.CONTEXT_PARALLEL: [[rank] for rank in range(8)],
    }


def test_context_ranks_share_a_batch_and_shard_weights():
    layout = Layout(dp=2, tp=2, cp=2)
    assert layout.groups(Role.CONTEXT_PARALLEL) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert layout.groups(Role.SAME_BATCH) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert layout.groups(Role.DISTINCT_BATCHES) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert layout.groups(Role.WEIGHT_SHARDS) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_auto_sizes_divide_what_context_parallelism_leaves():
    assert resolve_layout("auto", "auto", 1, 8, 8, cp=2) == Layout(2, 2, cp=2)
    with pytest.raises(ValueError, match=r"context_parallel_size=3 .* 1, 2, 4, 8\."):
        resolve_layout("auto", "auto", 1, 8, 8, cp=3)
    with pytest.raises(ValueError, match="layouts: 4x1, 2x2, 1x4"):
        resolve_layout(4, 2, 1, 8, 8, cp=2)


@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(3, 2), Layout(6, 4, 3, 2)], ids=str)
def test_each_rank_is_at_its_index_in_its_group(layout):
    for role in Role:
        for rank in range(layout.world_size):
            members = layout.members(role, rank)
            assert (len(members), members[layout.index(role, rank)]) == (layout.size(role), rank)
