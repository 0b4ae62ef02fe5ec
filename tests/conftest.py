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

ON_BOTH_ENGINES = (
    "test_validation_on_other_routes",
    "test_evaluation_keeps_weights",
    "test_at_most_three_layers",
    "test_each_unit_is_reduced_once",
)
ON_EACH_LAYOUT = (
    "test_sgd",
    "test_clipping_and_accumulation_with_a_short_last_window",
    "test_weights_used_outside_their_layers",
    "test_each_sample_counts_once_for_any_dataset_size",
    "test_predictions_come_once_and_in_order",
    "test_training_ranks_that_take_different_branches",
)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines"):
        metafunc.parametrize("engine", harness.ENGINES, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Deals the pairs of engine and layout to `make test`, to the rest of CI, and to `-m slow`."""
    cases = defaultdict(dict)
    for item in items:
        given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if "engine" in given and not item.get_closest_marker("slow"):
            pair = given.pop("engine"), given.pop("layout", "")
            cases[item.function, repr(given)][pair] = item
    for by_pair in cases.values():
        first = next(iter(by_pair.values()))
        in_ci = pairs_in_ci(first, list(by_pair))
        quick = quick_pair(in_ci, list(by_pair))
        for pair, item in by_pair.items():
            if pair != quick:
                item.add_marker(pytest.mark.extended if pair in in_ci else pytest.mark.slow)


def quick_pair(in_ci, pairs):
    """On the default engine if the test runs there, and if it can be, one that CI runs anyway."""
    layouts = [layout for _, layout in in_ci]
    return min(
        pairs,
        key=lambda pair: (
            pair[0] != "fsdp2",
            pair[1].startswith("1x"),
            pair not in in_ci,
            pair[1] not in layouts,
        ),
    )


def pairs_in_ci(item, pairs):
    turn = zlib.crc32(item.name.encode())
    if item.get_closest_marker("one_engine_will_do"):
        pairs = [pair for pair in pairs if pair[0] == "fsdp2"]
    if item.originalname.startswith(ON_BOTH_ENGINES):
        return pairs
    if item.originalname in ON_EACH_LAYOUT:
        layouts = dict.fromkeys(layout for _, layout in pairs)
        layouts = sorted(layouts, key=lambda layout: layout.startswith("1x"))
        return [(harness.ENGINES[(turn + n) % 2], layout) for n, layout in enumerate(layouts)]
    # With one data-parallel rank, the engine has nothing to do.
    pairs = [pair for pair in pairs if not pair[1].startswith("1x")] or pairs
    return [pairs[turn % len(pairs)]]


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
