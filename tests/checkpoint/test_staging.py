"""The buffer of a background save is cheap to fill again."""

import os
import resource

import pytest
import torch

from lightning_sharded.checkpoint.snapshot import take_snapshot
from lightning_sharded.checkpoint.storage.staging import Staging
from tests.harness import assert_identical, reference


def staged(staging, weights):
    copy = staging.copy(take_snapshot({"state_dict": weights}, is_first_rank=True))
    return [held.pieces[0].values for held in copy.tensors.values()]


def test_no_page_is_copied_after_a_fork():
    def scenario(_):
        staging, weights = Staging(), {"a": torch.rand(2**23)}
        staged(staging, weights)
        if (worker := os.fork()) == 0:
            os._exit(0)
        os.waitpid(worker, 0)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        staged(staging, weights)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert reference(scenario) < 2**25 / resource.getpagesize() / 4


@pytest.mark.needs_device
def test_buffer_is_pinned_and_whole_when_the_copy_returns():
    def scenario(run):
        values = [torch.rand(3, 5), torch.arange(7), torch.rand(100).half()]
        slots = staged(Staging(), {str(n): each.to(run.device) for n, each in enumerate(values)})
        assert_identical(slots, values)
        return [slot.is_pinned() for slot in slots]

    assert reference(scenario) == [True] * 3
