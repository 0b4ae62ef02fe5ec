"""One rank fails, or a signal comes: all ranks end, and the last checkpoint loads."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from benchmarks.launch import Failure
from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from lightning_sharded.comm.ending import wait_for_readers
from tests.harness import (
    ROOT,
    Run,
    assert_close,
    assert_identical,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.models import MLP, Language, Regression, adamw, tokens, vectors

pytestmark = pytest.mark.both_engines


def saving_each_step(**options):
    saver = ModelCheckpoint(".", every_n_train_steps=1, save_last=True, save_top_k=0)
    plugins = [ShardedCheckpointIO(async_save=True), *options.pop("plugins", ())]
    callbacks = [*options.pop("callbacks", ()), saver]
    return {"callbacks": callbacks, "plugins": plugins, "enable_checkpointing": True, **options}


class Faulty(Language):
    def __init__(self, place, fault):
        super().__init__()
        self.place, self.fault = place, fault

    def strike(self, place):
        if (place, self.global_rank, self.global_step) == (self.place, 1, 2):
            self.fault()

    def collate(self, samples):
        self.strike("loader")
        return torch.stack(samples)

    def loss(self, batch):
        loss = super().loss(batch)
        self.strike("step" if self.training else "validation")
        return loss


def fail():
    raise ArithmeticError("the first cause")


FAULTS = {
    "step": ("step", fail),
    "loader": ("loader", fail),
    "validation": ("validation", fail),
    "kill": ("step", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "stall": ("step", lambda: time.sleep(8)),
}


@pytest.mark.parametrize("layout", ["2x1", "2x2"])
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_on_one_rank_ends_all(fault, layout):
    def scenario(run):
        model, timeout = Faulty(*FAULTS[fault]), timedelta(seconds=5 if fault == "stall" else 600)
        trainer = run.trainer({"timeout": timeout}, **saving_each_step(val_check_interval=2))
        loader = run.loader(tokens(), collate_fn=model.collate)
        trainer.fit(model, loader, run.loader(tokens(12), shuffle=False))

    ends = outcomes(layout, scenario, seconds=60)
    assert all(isinstance(end, Failure) and end.kind != "hang" for end in ends), ends
    if FAULTS[fault][1] is fail:
        assert (ends[1].kind, ends[1].message) == ("ArithmeticError", "the first cause")
    if fault == "stall":
        assert any("Timed out" in end.message for end in ends)
    assert load_full_checkpoint("last.ckpt")["global_step"] in (1, 2)


class Signalled(Callback):
    """In the middle of a backward pass, on one rank alone."""

    def __init__(self, number):
        self.number = number

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_rank, trainer.global_step) == (1, 1):
            loss.register_hook(lambda _: signal.raise_signal(self.number))


@pytest.mark.one_engine_will_do
def test_sigterm_stops_all_ranks_at_one_step_with_the_save_finished():
    def scenario(run):
        trainer = run.trainer(**saving_each_step(callbacks=[Signalled(signal.SIGTERM)]))
        with pytest.raises(SystemExit):
            trainer.fit(Language(), run.loader(tokens()))
        return trainer.global_step, trainer.received_sigterm

    assert launch("2x1", scenario) == [(2, True)] * 2
    assert load_full_checkpoint("last.ckpt")["global_step"] == 2


def exception_savers():
    saver = ModelCheckpoint(".", "stopped", every_n_epochs=0, save_on_exception=True)
    return [saver, OnExceptionCheckpoint(".")]


@pytest.mark.one_engine_will_do
def test_torchruns_sigterm_to_the_process_group_spares_loader_workers():
    class SignalsGroup(Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 1:
                os.killpg(0, signal.SIGTERM)
                time.sleep(0.5)

    def scenario(run):
        os.setsid()
        os.environ.update(TORCHELASTIC_RUN_ID="x", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
        trainer = run.trainer(**saving_each_step(callbacks=[SignalsGroup()]))
        with pytest.raises(SystemExit):
            trainer.fit(Language(), run.loader(tokens(), num_workers=1))
        return trainer.global_step

    assert launch("2x1", scenario) == [2, 2]


@pytest.mark.one_engine_will_do
def test_error_after_the_strategys_teardown_starts_no_save():
    def scenario(run):
        model = Language()
        model.on_fit_end = fail if run.rank == 0 else lambda: None
        run.fit(model, tokens(12), callbacks=exception_savers(), enable_checkpointing=True)

    assert outcomes("2x1", scenario)[0].kind == "ArithmeticError"


def test_error_on_one_rank_starts_no_save():
    def scenario(run):
        run.fit(Faulty("step", fail), tokens(), **saving_each_step(callbacks=exception_savers()))

    ends = outcomes("2x1", scenario, seconds=60)
    assert all(isinstance(end, Failure) and end.kind != "hang" for end in ends), ends
    assert (ends[1].kind, ends[1].message) == ("ArithmeticError", "the first cause")
    assert [path.name for path in Path().glob("*.ckpt")] == ["last.ckpt"]
    assert load_full_checkpoint("last.ckpt")["global_step"] in (1, 2)


def test_sigterm_saves_at_the_end_of_the_window_for_callbacks_that_save_on_an_exception():
    def scenario(run, **options):
        return run.fit(Language(adamw), tokens(96), accumulate_grad_batches=2, **options)

    def stopped(run):
        callbacks = [Signalled(signal.SIGTERM), *exception_savers()]
        with pytest.raises(SystemExit):
            scenario(run, callbacks=callbacks, enable_checkpointing=True)

    launch("2x2", stopped)
    assert load_full_checkpoint("on_exception.ckpt")["global_step"] == 2
    expected = reference(scenario)
    resumed = launch("2x1", lambda run: scenario(run, ckpt_path="stopped.ckpt"))[0]
    assert_close(resumed["losses"], expected["losses"][4:])
    assert_close(resumed["weights"], expected["weights"])


def slurm_variables(rank, world_size):
    slurm = {"NTASKS": world_size, "NTASKS_PER_NODE": world_size, "NODEID": 0}
    slurm |= {"PROCID": rank, "LOCALID": rank, "JOB_ID": 77, "JOB_NAME": "train"}
    path = f"{os.getcwd()}:{os.environ['PATH']}"  # for a stand-in for scontrol
    return {f"SLURM_{key}": str(value) for key, value in slurm.items()} | {"PATH": path}


def enter_slurm(run):
    os.environ.update(slurm_variables(run.rank, run.world_size))


@pytest.mark.one_engine_will_do
def test_last_is_what_the_requeue_signal_saved_unless_another_run_did():
    Path("scontrol").write_text("#!/bin/sh\n")
    Path("scontrol").chmod(0o755)

    def job(run, folder, steps, callbacks=()):
        enter_slurm(run)
        saver = ModelCheckpoint(folder, every_n_train_steps=100, save_last=True, save_top_k=0)
        options = {"enable_checkpointing": True, "ckpt_path": "last", "max_steps": steps}
        run.fit(Language(), tokens(96), callbacks=[*callbacks, saver], **options)
        return run.last_trainer.ckpt_path and Path(run.last_trainer.ckpt_path).name

    class Ends(Signalled):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                raise StopAsyncIteration

    launch("1x1", partial(job, folder="a", steps=1))
    ends = outcomes("2x1", partial(job, folder="a", steps=9, callbacks=[Ends(signal.SIGUSR1)]))
    assert [end.kind for end in ends] == ["StopAsyncIteration"] * 2
    assert launch("1x1", partial(job, folder="b", steps=1)) == [None]
    assert launch("3x1", partial(job, folder="a", steps=3)) == ["hpc_ckpt_1.ckpt"] * 3


@pytest.mark.one_engine_will_do
def test_slurm_requeue_saves_between_windows_and_the_next_job_goes_on():
    # It stands in for SLURM's command, and notes whether the checkpoint was whole by then.
    Path("scontrol").write_text('#!/bin/sh\nls hpc_ckpt_1.ckpt > "$1 $2"\n')
    Path("scontrol").chmod(0o755)

    def scenario(run, callbacks=()):
        if run.layout:
            enter_slurm(run)
        options = {"accumulate_grad_batches": 2, "plugins": [ShardedCheckpointIO(async_save=True)]}
        record = run.fit(Language(adamw), tokens(96), callbacks=callbacks, **options)
        assert not run.layout or isinstance(
            run.last_trainer.strategy.cluster_environment, SLURMEnvironment
        )
        return record

    expected = reference(scenario)
    launch("2x1", lambda run: scenario(run, [Signalled(signal.SIGUSR1)]))
    assert "hpc_ckpt_1.ckpt" in Path("requeue 77").read_text()
    resumed = launch("3x1", scenario)[0]
    assert_close(resumed["losses"], expected["losses"][4:])
    assert_close(resumed["weights"], expected["weights"])


def test_nan_on_one_rank_is_handled_alike_on_all():
    class Diverges(Language):
        def training_step(self, batch, batch_idx):
            is_struck = (self.global_rank, self.global_step) == (1, 1)
            loss = self.loss(batch) * (torch.nan if is_struck else 1)
            self.log("own_loss", loss)
            return loss

    def scenario(run):
        model, stop = Diverges(), EarlyStopping("own_loss", check_on_train_epoch_end=True)
        run.fit(model, tokens(24), callbacks=[stop], max_epochs=5, gradient_clip_val=1.0)
        return run.last_trainer.global_step, weights_of(model)

    first, second = launch("2x1", scenario)
    assert_identical(first, second)
    assert first[0] == 2
    assert all(first[1][name].isnan().all() for name, _ in Language().named_parameters())


@pytest.mark.one_engine_will_do
def test_validation_by_time_starts_on_all_ranks_at_once():
    class Counting(Language):
        def on_validation_start(self):
            self.validated_at = [*getattr(self, "validated_at", ()), self.global_step]

        def on_train_batch_end(self, *_):
            time.sleep(1.1 * (self.global_rank == 3 and self.global_step == 2))

    def scenario(run):
        model, options = Counting(), {"val_check_interval": {"seconds": 1}}
        run.trainer(num_sanity_val_steps=0, **options).fit(
            model, run.loader(tokens()), run.loader(tokens(12), shuffle=False)
        )
        return model.validated_at

    first, *others = launch("2x2", scenario, seconds=60)
    assert 2 in first and others == [first] * 3


@pytest.mark.also_simulated
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("place", ["on_save_checkpoint", "on_train_batch_end", "on_train_end"])
def test_rank_that_catches_its_error_and_exits_ends_the_job(place):
    def scenario(run):
        model, start = Language(), time.monotonic()
        if run.rank == 1:
            setattr(model, place, lambda *_: fail())
        trainer = run.trainer(max_steps=2, **saving_each_step())
        with pytest.raises((ArithmeticError, RuntimeError)):  # as Hydra does
            trainer.fit(model, run.loader(tokens()))
        wait_for_readers()  # Python's exit runs it, which the harness leaves out.
        return time.monotonic() - start

    assert max(launch("2x2", scenario, seconds=60)) < 45


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    "others_wait_in", ["a second Trainer", "another layout", "their own group"]
)
def test_rank_that_exits_after_its_first_trainer_ends_the_job(others_wait_in):
    def scenario(run):
        model, second = Regression(MLP()), Regression(MLP())
        run.trainer(max_steps=1).fit(model, run.loader(vectors()))
        group = torch.distributed.new_group()
        later = Run("1x2") if others_wait_in == "another layout" else run
        with pytest.raises((ArithmeticError, RuntimeError)):
            if run.rank == 1 and others_wait_in == "a second Trainer":
                second.configure_model = fail
            elif run.rank == 1:
                fail()
            if others_wait_in == "their own group":
                torch.distributed.barrier(group)
            later.trainer(max_steps=1).fit(second, later.loader(vectors()))
        wait_for_readers()

    launch("2x1", scenario, seconds=30)


@pytest.mark.one_engine_will_do
def test_no_helper_thread_is_left_when_python_shuts_down():
    """One that returned from torch then would abort the process, though the job has succeeded."""

    def scenario(run):
        models = [Regression(MLP()), Regression(MLP())]
        for model in models:
            run.trainer(max_steps=1).fit(model, run.loader(vectors()))
        if run.rank == 0:
            weights_of(models[0])
        before = {thread.name for thread in threading.enumerate()}
        wait_for_readers()
        return before, [thread.name for thread in threading.enumerate()]

    for before, after in launch("2x2", scenario):
        assert {"sharded2d-listener", "sharded2d-watchdog"} <= before
        assert after == ["MainThread"]


SCRIPT = """
import signal, sys, lightning_sharded
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from tests.models import Language, tokens
from tests.integrations.test_faults import fail, saving_each_step

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

class Model(Language):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 1:
            print("under way", flush=True)
            fail() if sys.argv[2] == "raise" else None

Trainer(
    strategy=lightning_sharded.Sharded2DStrategy(engine=sys.argv[1]), accelerator="cpu", devices=2,
    max_epochs=100, enable_progress_bar=False, **saving_each_step(),
).fit(Model(), DataLoader(tokens(999), 1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "SIGINT", "SIGTERM"])
def test_under_lightnings_launcher_no_process_is_left(how, engine):
    Path("train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "train.py", engine, how]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as main:
        assert any("under way" in line for line in main.stdout)
        children = psutil.Process(main.pid).children()
        if how == "SIGINT":  # A terminal sends Ctrl-C to all, and a scheduler SIGTERM to one.
            os.killpg(main.pid, signal.SIGINT)
        elif how == "SIGTERM":
            main.terminate()
        output, _ = main.communicate(timeout=40)
    assert (main.returncode == 0) == (how == "SIGTERM"), output
    assert ("ArithmeticError: the first cause" in output) == (how == "raise")
    _, left = psutil.wait_procs(children, 10)
    assert [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []
    assert load_full_checkpoint("last.ckpt")["global_step"] >= (2 if how == "raise" else 3)


@pytest.mark.slow
def test_two_thousand_steps_hold_memory_threads_and_files_flat(monkeypatch):
    # torch's record of the last 2,000 collectives would still be filling at the first reading.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "20")

    def scenario(run):
        process, readings = psutil.Process(), {}

        class Reads(Callback):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step in (390, 1990):  # long after a save
                    readings[trainer.global_step] = (
                        process.memory_info().rss,
                        process.num_threads(),
                        process.num_fds(),
                    )

        saver = ModelCheckpoint(str(run.layout), every_n_train_steps=100, save_last=True)
        trainer = run.trainer(
            callbacks=[Reads(), saver],
            plugins=[ShardedCheckpointIO(async_save=True)],
            enable_checkpointing=True,
            val_check_interval=50,
        )
        model = Language(lambda model: torch.optim.SGD(model.parameters(), 0.02))
        trainer.fit(model, run.loader(tokens(24_000)), run.loader(tokens(24, 2), shuffle=False))
        return trainer.callback_metrics["val_loss"], readings

    expected, _ = reference(scenario, seconds=900)
    for loss, readings in launch("2x2", scenario, 1800):
        print(loss.item(), expected.item(), readings)
        assert_close(loss, expected)
        assert readings[1990][0] - readings[390][0] < 5e6
        assert readings[1990][1:] == readings[390][1:]
