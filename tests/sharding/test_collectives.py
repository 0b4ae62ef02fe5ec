"""How much is sent in a step. These counts do not depend on the machine."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_sharded.comm import collectives
from lightning_sharded.comm.collectives import LARGEST_DIRECT_SUM, all_reduce
from lightning_sharded.demos.llama import SmallLlama
from tests.harness import (
    CollectiveLog,
    assert_close,
    assert_identical,
    assert_matches_reference,
    count,
    launch,
)
from tests.models import Language, adamw, tokens

pytestmark = pytest.mark.both_engines

LAYERS = 4
# And one each for the embedding, the output layer's input and the gradients of unsplit weights.
REDUCTIONS = 2 * 2 * LAYERS + 3


class Quiet(SmallLlama):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def last_step(layout, **options):
    def scenario(run):
        log = CollectiveLog()
        model = Quiet(vocabulary=37, width=32, layers=LAYERS)
        trainer = run.trainer({"resident_bytes": 0}, callbacks=[log], **options)
        trainer.fit(model, DataLoader(tokens(12), 2))
        return log.training[-1]

    return launch(layout, scenario, accelerator="cpu")[0]


def test_one_all_reduce_per_block_in_each_direction():
    calls = last_step("1x2")
    assert count(calls, "all_reduce", "tensor_parallel") == len(calls) - 1 == REDUCTIONS
    assert count(calls, "all_gather", "tensor_parallel") == 1  # the logits


def test_each_unit_is_reduced_once_and_gathered_at_most_twice():
    calls = last_step("2x2")
    units = LAYERS + 2
    assert count(calls, "reduce_scatter") == units
    # Backward needs no embedding weights, and the head and the last layer are still there.
    assert count(calls, "all_gather") == 2 * units - 3
    assert count(calls, "all_reduce") == 1
    assert count(calls, "all_reduce", "tensor_parallel") == REDUCTIONS


def test_mixed_precision_gathers_bfloat16_and_reduces_float32():
    calls = last_step("2x1", precision="bf16-mixed")
    gathers = [dtype for name, _, dtype, _ in calls if name == "all_gather"]
    assert gathers == [torch.float32] + [torch.bfloat16] * (2 * LAYERS)  # the embedding is exact
    assert {dtype for name, _, dtype, _ in calls if "reduce" in name} == {torch.float32}


def test_with_no_tuning_the_cpu_makes_the_calls_of_a_gpu(monkeypatch):
    monkeypatch.setenv("LIGHTNING_SHARDED_GLOO_TUNING", "0")

    def scenario(run):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        collectives._exchange = None  # Every direct send goes through it.
        record = run.fit(Language(adamw), tokens(24), tokens(12), gradient_clip_val=0.2)
        threads = map(int, os.listdir("/proc/self/task"))
        assert os.SCHED_BATCH not in map(os.sched_getscheduler, threads)
        return record

    assert_matches_reference("2x2", scenario, accelerator="cpu")


@pytest.mark.one_engine_will_do
def test_gloos_threads_preempt_no_rank():
    def scenario(run):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        run.trainer().fit(Quiet(vocabulary=37, width=32, layers=1), DataLoader(tokens(4), 2))
        threads = map(int, os.listdir("/proc/self/task"))
        return os.sched_getscheduler(0), list(map(os.sched_getscheduler, threads))

    own, policies = launch("2x1", scenario, accelerator="cpu")[0]
    assert own == os.SCHED_OTHER
    assert policies.count(os.SCHED_BATCH) == 5 * 3  # A group has a socket thread and two workers.


@pytest.mark.one_engine_will_do
def test_sums_of_any_size_have_the_same_bits_on_all_ranks():
    sizes = (0, 1, 1000, LARGEST_DIRECT_SUM // 4)

    def values(rank, size):
        return torch.randn(size, generator=torch.Generator().manual_seed(rank))

    def scenario(run):
        dist.init_process_group("gloo")
        sums = [values(run.rank, size) for size in sizes]
        for tensor in sums:
            all_reduce(tensor, dist.group.WORLD)
        return sums

    first, *others = launch("3x1", scenario, accelerator="cpu")
    assert_identical(others, [first] * 2)
    assert_close(first, [sum(values(rank, size) for rank in range(3)) for size in sizes])
