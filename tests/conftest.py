import os
from collections import defaultdict

import pytest
import torch

from tests import harness
from tests.simulated import build

# Ranks are forked from this process, so it must start no thread pool and no CUDA context.
torch.set_num_threads(1)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# With no core to spare, gloo's thread preempts a rank and spins on its lock. This policy stops
# that, and makes a collective of four ranks five times as fast.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# An engine only holds shards, gathers them and reduces gradients. All above that is shared.
ENGINE_CONTRACT = (
    *("sharding/", "tensors/", "checkpoint/", "init/", "optim/", "cli/"),
    *("runtime/test_training", "runtime/test_options", "runtime/test_device"),
    *("runtime/test_bare_loop", "parallel/test_adapters", "integrations/test_resume"),
)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_engines"):
        metafunc.parametrize("engine", harness.ENGINES, indirect=True)
    if metafunc.definition.get_closest_marker("needs_device"):
        on_gpu = pytest.param("cuda", marks=pytest.mark.gpu)
        metafunc.parametrize("accelerator", ["simulated", on_gpu], indirect=True)
    elif metafunc.definition.get_closest_marker("also_simulated"):
        accelerators = dict.fromkeys([harness.ACCELERATOR, "simulated"])
        metafunc.parametrize("accelerator", list(accelerators), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Deals each test's engines and layouts to `make test`, the rest of CI, and `-m slow`.

    | The test's case               | Default engine | ZeRO-3                           |
    |-------------------------------|----------------|----------------------------------|
    | At its main layout            | `make test`    | CI if in the contract, else slow |
    | At another, if `every_layout` | CI             | slow                             |
    | At another                    | slow           | slow                             |

    The contract is what an engine could break: `ENGINE_CONTRACT`, less `one_engine_will_do`.
    The main layout is 2x2, where both axes are at work, or else the first that the test lists.
    If a test is `also_simulated`, CI runs its first case on that device with ZeRO-3, which stands
    for the run on the CPU. If `one_engine_will_do`, it has the default engine. The tests of
    `sharding/` have both.
    """
    # autograd counts the devices at its first use, so these ranks are forked before any other test
    # has run a backward pass in this process.
    items.sort(key=lambda item: not uses_simulated_device(item))
    cases, first_cases = defaultdict(list), {}
    for item in items:
        given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if item.get_closest_marker("both_engines") and not item.get_closest_marker("slow"):
            engine, layout = given.pop("engine"), given.pop("layout", "2x2")
            given.pop("accelerator", None)
            first_cases.setdefault(item.function, repr(given))
            cases[item.function, repr(given)].append((engine, layout, item))
    for (function, case), alike in cases.items():
        layouts = [layout for _, layout, _ in alike]
        main_layout = "2x2" if "2x2" in layouts else layouts[0]
        is_first = case == first_cases[function]
        for engine, layout, item in alike:
            if (tier := tier_of(item, engine, layout == main_layout, is_first)) is not None:
                item.add_marker(tier)


def accelerator_of(item):
    return item.callspec.params.get("accelerator") if hasattr(item, "callspec") else None


def uses_simulated_device(item):
    return accelerator_of(item) == "simulated" or item.get_closest_marker("simulated") is not None


def tier_of(item, engine, is_main_layout, is_first_case):
    has_twin = item.get_closest_marker("also_simulated") is not None
    if has_twin and accelerator_of(item) == "simulated":
        chosen = "fsdp2" if item.get_closest_marker("one_engine_will_do") else "zero3"
        is_chosen = engine == chosen or item.path.parent.name == "sharding"
        return "extended" if is_main_layout and is_first_case and is_chosen else "slow"
    if engine == "fsdp2" and is_main_layout:
        return None
    if engine == "fsdp2":
        return "extended" if item.get_closest_marker("every_layout") else "slow"
    is_covered = item.get_closest_marker("one_engine_will_do") or (has_twin and is_first_case)
    is_in_contract = item.nodeid.removeprefix("tests/").startswith(ENGINE_CONTRACT)
    return "extended" if is_main_layout and is_in_contract and not is_covered else "slow"


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    monkeypatch.setattr(harness.Run, "engine", getattr(request, "param", "fsdp2"))
    return harness.Run.engine


@pytest.fixture(autouse=True)
def accelerator(request, monkeypatch):
    usual = "simulated" if request.node.get_closest_marker("simulated") else harness.ACCELERATOR
    name = getattr(request, "param", usual)
    monkeypatch.setattr(harness.Run, "default_accelerator", name)
    if name == "simulated":
        build.library()
    return name


@pytest.fixture(autouse=True)
def _expected_slow_paths(request, monkeypatch):
    phrases = [phrase for mark in request.node.iter_markers("slow_path") for phrase in mark.args]
    monkeypatch.setattr(harness.Run, "slow_paths", phrases)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # A command leaves them for later ranks.
        os.environ.pop(name, None)
