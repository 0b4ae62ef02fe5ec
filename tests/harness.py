"""Runs one scenario on a layout and in one plain process, and compares the two."""

import contextlib
import logging
import os
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import deepspeed  # noqa: F401  (once here, and not in each rank)
import psutil
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.launch import Failure, devices_for, results_of, run_ranks
from lightning_sharded import Sharded2DStrategy
from lightning_sharded.cli.main import main
from lightning_sharded.comm.messages import SlowPathWarning

ROOT = Path(__file__).parents[1]
LAYOUTS = ("2x1", "1x2", "2x2")
ENGINES = ("fsdp2", "zero3")
GLOBAL_BATCH = 12
SECONDS = int(os.environ.get("SHARDED_TEST_SECONDS", 180))  # after which a rank counts as hung
ACCELERATOR = os.environ.get("SHARDED_TEST_ACCELERATOR", "cpu")


@dataclass
class Run:
    """What a scenario is given. With no layout it is the reference: stock Lightning, alone."""

    layout: str | None = None
    accelerator: str = field(default_factory=lambda: Run.default_accelerator)
    defaults: dict = field(default_factory=dict)
    # Fixtures set these for each test.
    engine = "fsdp2"
    slow_paths = ()
    default_accelerator = ACCELERATOR

    def __post_init__(self):
        sizes, _, context = (self.layout or "1x1").partition("c")  # "2x1c2" has cp=2
        (self.dp, self.tp), self.cp = map(int, sizes.split("x")), int(context or 1)
        self.world_size = self.dp * self.cp * self.tp

    @property
    def rank(self):
        return int(os.environ["RANK"])

    @property
    def dp_rank(self):
        return self.rank // (self.cp * self.tp)

    @property
    def devices(self):
        if self.accelerator == "simulated":
            return [torch.device("sim", 0)] * self.world_size
        return devices_for(self.accelerator, self.world_size)

    @property
    def device(self):
        return self.devices[self.rank]

    def trainer(self, strategy=None, **options):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        options = {"enable_checkpointing": False, "max_epochs": 1, **quiet, **options}
        options["accelerator"] = self.accelerator
        if self.accelerator == "simulated":
            from tests.simulated.frameworks import trainer_options

            options = trainer_options(options)
        if self.layout is None:
            return Trainer(strategy=SingleDeviceStrategy(self.device), devices=1, **options)
        strategy = Sharded2DStrategy(
            data_parallel_size=self.dp,
            tensor_parallel_size=self.tp,
            context_parallel_size=self.cp,
            parallel_devices=self.devices,
            **{"engine": self.engine} | self.defaults | (strategy or {}),
        )
        return Trainer(strategy=strategy, **options)

    def loader(self, dataset, shuffle=True, global_batch=GLOBAL_BATCH, **options):
        """The reference replays the order that Lightning's injected sampler gives."""
        if self.layout is None and shuffle:
            options["sampler"] = DistributedSampler(dataset, num_replicas=1, rank=0)
        elif "sampler" not in options:
            options["shuffle"] = shuffle
        return DataLoader(dataset, global_batch // self.dp, **options)

    def fit(self, model, dataset, validation=None, callbacks=(), ckpt_path=None, **options):
        recorder = Recorder()
        trainer = self.trainer(callbacks=[recorder, *callbacks], **options)
        val_loader = None if validation is None else self.loader(validation, shuffle=False)
        trainer.fit(model, self.loader(dataset), val_loader, ckpt_path=ckpt_path)
        self.last_trainer = trainer
        return recorder.record | {"weights": weights_of(model)}


def whole(tensor):
    full = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full.detach().cpu().clone()


def weights_of(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


class Recorder(Callback):
    def __init__(self):
        self.record = {"losses": [], "grads": [], "validation": []}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if outputs:
            self.record["losses"].append(whole(module.all_gather(whole_loss(outputs)).mean()))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        named = [(n, p) for n, p in module.named_parameters() if id(p) in stepped]
        with _unlisted():
            self.record["grads"].append({n: whole(p.grad) for n, p in named if p.grad is not None})

    def on_validation_end(self, trainer, module):
        metrics = trainer.callback_metrics.items()
        self.record["validation"].append({k: whole(v) for k, v in metrics if k.startswith("val")})


def whole_loss(outputs):
    return outputs["loss"].detach().float()


def _prepared(scenario, run):
    def work():
        slow_paths = []
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", SlowPathWarning)
        warnings.showwarning = lambda message, *_: slow_paths.append(str(message))
        logging.disable(logging.INFO)
        if run.accelerator == "simulated":
            result = _on_simulated_device(scenario, run)
        else:
            torch.manual_seed(0)
            result = scenario(run)
        # A fallback gives the right numbers too, so a test must say which ones it expects.
        unexpected = [text for text in slow_paths if not any(map(text.count, run.slow_paths))]
        assert not unexpected, unexpected
        return result

    return work


def _on_simulated_device(scenario, run):
    from tests.simulated import device, frameworks  # noqa: F401  (Importing installs them.)

    torch.manual_seed(0)
    result = scenario(run)
    assert not device.races(), "\n".join(dict.fromkeys(device.races()))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)  # The test has no such device.


def launch(layout, scenario, seconds=SECONDS, **options):
    """Every rank's result."""
    run = Run(layout, **options)
    return results_of(run.world_size, _prepared(scenario, run), seconds)


def reference(scenario, **options):
    return launch(None, scenario, **options)[0]


def outcomes(layout, scenario, seconds=90, **options):
    run = Run(layout, **options)
    return run_ranks(run.world_size, _prepared(scenario, run), seconds)


def assert_refused(layout, scenario, *phrases, **options):
    """Every rank raises, none hangs, and each message holds all the phrases."""
    for outcome in outcomes(layout, scenario, **options):
        assert isinstance(outcome, Failure), f"not refused: {outcome}"
        for phrase in phrases:
            assert phrase in outcome.message, f"{outcome.kind}: {outcome.trace}"


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def assert_matches_reference(layout, scenario, tolerance=1e-5, **options):
    """Each rank gathers from its own replicas, so equal results mean bit-identical replicas."""
    first, *others = launch(layout, scenario, **options)
    assert_close(first, reference(scenario, **options), tolerance)
    for other in others:
        assert_identical(other, first)
    return first


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


COLLECTIVES = ("all_reduce", "all_gather", "all_gather_single", "reduce_scatter_single", "isend")


def collectives(mesh):
    """Lists the collectives on the mesh's own groups, as (name, dimension, dtype, elements)."""
    return _collectives({mesh.get_group(name): name for name in mesh.mesh_dim_names})


def collectives_on(group):
    return _collectives({group: ""})


class _Listing:
    is_paused = False


@contextlib.contextmanager
def _collectives(dimensions):
    calls = []

    def watch(frame, event, _):
        code = frame.f_code
        if (
            event == "call"
            and not _Listing.is_paused
            and code.co_name in COLLECTIVES
            and "distributed_c10d" in code.co_filename
        ):
            if (dimension := dimensions.get(frame.f_locals["group"])) is not None:
                tensor = next(v for v in frame.f_locals.values() if isinstance(v, torch.Tensor))
                name = code.co_name.removesuffix("_single")
                if name == "isend":  # Over gloo, most collectives are direct sends.
                    callers = (entry.name for entry in traceback.extract_stack(frame, 5))
                    name = next(
                        (n.removeprefix("start_") for n in callers if n.startswith("start_")), name
                    )
                calls.append((name, dimension, tensor.dtype, tensor.numel()))

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def _unlisted():
    """The harness's own reads are not the collectives that a test counts."""
    _Listing.is_paused = True
    try:
        yield
    finally:
        _Listing.is_paused = False


class CollectiveLog(Callback):
    """The collectives of each training and validation batch."""

    def __init__(self):
        self.training, self.validation = [], []

    def start(self, module, batches):
        self.stack = contextlib.ExitStack()
        batches.append(self.stack.enter_context(collectives(module.device_mesh)))

    def on_train_batch_start(self, trainer, module, *_):
        self.start(module, self.training)

    def on_validation_batch_start(self, trainer, module, *_):
        self.start(module, self.validation)

    def on_train_batch_end(self, *_):
        self.stack.close()

    on_validation_batch_end = on_train_batch_end


def count(calls, name, dimension="data_parallel"):
    return sum(call[:2] == (name, dimension) for call in calls)


def command(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["lightning-sharded", *arguments])
        threads = psutil.Process().num_threads()
        main()
    # A joined thread still runs its native destructors, and a fork would inherit their locks.
    deadline = time.monotonic() + 0.5
    while psutil.Process().num_threads() > threads and time.monotonic() < deadline:
        time.sleep(0.01)


def in_tiers(cases, quick, in_ci=None):
    """The first `quick` run in `make test`, the first `in_ci` in CI, and the rest are slow."""
    cases = list(cases)
    in_ci = len(cases) if in_ci is None else in_ci
    extended = [pytest.param(case, marks=pytest.mark.extended) for case in cases[quick:in_ci]]
    slow = [pytest.param(case, marks=pytest.mark.slow) for case in cases[in_ci:]]
    return [*cases[:quick], *extended, *slow]
