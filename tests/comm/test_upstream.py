"""Each private name of torch.distributed that we use means what we take it to mean."""

import torch
import torch.distributed as dist

from lightning_sharded.comm import upstream
from tests.harness import launch


def test_counts_and_traced_collectives():
    def scenario(run):
        dist.init_process_group("gloo")
        group, own = dist.group.WORLD, torch.tensor([run.rank + 1.0])
        before = upstream.collectives_started(group)
        results = [upstream.traced_all_reduce(own, group), *upstream.traced_all_gather(own, group)]
        return torch.cat(results).tolist(), upstream.collectives_started(group) - before

    assert launch("2x1", scenario) == [([3, 1, 2], 2)] * 2


def test_is_profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert upstream.is_profiling()
    assert not upstream.is_profiling()


def test_groups_held_is_what_a_local_groups_name_follows_from():
    def scenario(run):
        dist.init_process_group("gloo")
        dist.new_group([0])
        held = len(upstream.groups_held())
        if run.rank == 1:
            dist.new_group([1], use_local_synchronization=True)
        both = dist.new_group([0, 1], use_local_synchronization=True)
        dist.barrier(both)
        return held, both.group_name

    (first, name), (second, others_name) = launch("2x1", scenario, seconds=30)
    assert (first, second) == (2, 1) and name == others_name
