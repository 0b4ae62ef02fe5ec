import os
import zlib
from collections import defaultdict

import pytest
import torch

from tests import harness

# Ranks are forked from this process, so it must start no thread pool and no CUDA context.
torch.set_num_threads(1)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# With no core to spare, gloo's thread preempts a rank and spins on its lock. This policy stops
# that, and makes a collective of four ranks five times as fast.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

ALWAYS_ON_BOTH = (
    "test_validation_on_other_routes",
    "test_evaluation_keeps_weights",
    "test_a_budget_keeps",
    "test_at_most_three_layers",
    "test_optimizer_that_needs_whole",
    "test_each_unit_is_reduced_once",
    "test_options_compose",
)
ALSO_WITHOUT_UNITS = (
    "test_sgd",
    "test_clipping_and_accumulation_with_a_short_last_window",
    "test_weights_used_outside_their_layers",
    "test_each_sample_counts_once_for_any_dataset_size",
    "test_predictions_come_once_and_in_order",
    "test_training_over_nccl",
    "test_offloaded_state_stays_on_the_cpu",
)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines"):
        metafunc.parametrize("engine", harness.ENGINES, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test's layouts with units, each engine gets one. `-m slow` runs the other pairs."""
    layouts = defaultdict(dict)
    cases = [(item, item.callspec.params) for item in items if hasattr(item, "callspec")]
    for item, given in cases:
        if item.get_closest_marker("one_engine_will_do"):
            chosen = "fsdp2"
        elif item.get_closest_marker("both_engines") and "layout" not in given:
            if item.originalname.startswith(ALWAYS_ON_BOTH):
                continue
            chosen = harness.ENGINES[zlib.crc32(item.originalname.encode()) % 2]
        else:
            continue
        if given["engine"] != chosen:
            item.add_marker(pytest.mark.slow)
    cases = [(item, given) for item, given in cases if {"engine", "layout"} <= given.keys()]
    for item, given in cases:
        if not given["layout"].startswith("1x"):
            layouts[item.originalname][given["layout"]] = None
    for item, given in cases:
        own = list(layouts[item.originalname])
        if given["layout"] not in own:  # With one data-parallel rank, the engines are alike.
            turn = 0 if item.originalname in ALSO_WITHOUT_UNITS or not own else None
        elif len(own) > 1:
            turn = own.index(given["layout"]) + zlib.crc32(item.originalname.encode())
        else:
            continue
        if turn is None or given["engine"] != harness.ENGINES[turn % 2]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    monkeypatch.setattr(harness.Run, "engine", getattr(request, "param", "fsdp2"))
    return harness.Run.engine


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # A command leaves them for later ranks.
        os.environ.pop(name, None)
