import os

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


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines"):
        metafunc.parametrize("engine", harness.ENGINES, indirect=True)


def pytest_collection_modifyitems(items):
    def is_redundant(item):
        """With one data-parallel rank there are no units, and the engines run the same code."""
        given = getattr(getattr(item, "callspec", None), "params", {})
        return given.get("engine") == "zero3" and str(given.get("layout")).startswith("1x")

    items[:] = [item for item in items if not is_redundant(item)]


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
