"""What `ckpt_path="last"` and a requeued job resume from, where it is easy to take another."""

import errno
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.integrations.trainer.resume.requeue import Claim, claim_of, claim_path
from tests.harness import assert_identical, launch, warnings_of, weights_of
from tests.integrations.test_faults import enter_slurm
from tests.models import Language, tokens


class Watches(Callback):
    """It notes the first step, and may send the requeue signal."""

    def __init__(self, requeue_at):
        self.requeue_at = requeue_at

    def on_train_start(self, trainer, module):
        self.first_step = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.requeue_at:
            signal.raise_signal(signal.SIGUSR1)


@pytest.fixture(autouse=True)
def _scontrol(_work_in_a_scratch_folder):
    Path("scontrol").write_text("#!/bin/sh\n")
    Path("scontrol").chmod(0o755)


def job(run, steps, requeue_at=None, folder="saves", every=100, slurm=(), path="last", **options):
    """Returns the step from which it starts."""
    enter_slurm(run)
    os.environ.update({f"SLURM_{name}": value for name, value in dict(slurm).items()})
    saver = ModelCheckpoint(folder, every_n_train_steps=every, save_last=True, save_top_k=0)
    saver.CHECKPOINT_NAME_LAST = options.pop("name", "last")
    callbacks = [watch := Watches(requeue_at), saver]
    run.model, options = Language(layers=0), {"enable_checkpointing": True, **options}
    run.last_trainer = run.trainer(callbacks=callbacks, max_steps=steps, **options)
    run.last_trainer.fit(run.model, run.loader(tokens(120)), ckpt_path=path)
    return watch.first_step


def first_step(**options):
    return launch("2x1", partial(job, **{"steps": 9} | options))[0]


def test_requeued_job_goes_on_though_its_logger_gives_it_a_new_folder():
    def scenario(run, **options):
        return job(run, 4, folder=None, logger=CSVLogger("logs"), **options)

    launch("2x1", partial(scenario, requeue_at=2))
    assert launch("2x1", partial(scenario, slurm={"JOB_ID": "78"})) == [0, 0]
    assert launch("2x1", scenario) == [2, 2]


def test_jobs_that_get_their_signals_at_once_claim_different_names():
    folder, claims = Location.of("runs/gpt::v2"), [Claim("7", task, []) for task in "01"]
    paths = [claim_path(folder, claim) for claim in claims]
    assert [Path(path).name for path in paths] == ["hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]
    assert [claim_of(Location.of(path)) for path in paths] == claims


def test_each_task_of_an_array_resumes_its_own_run_and_validation_loads_none():
    def task(number, **options):
        slurm = {"ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": number}
        return {
            "slurm": slurm,
            "path": None,
            "default_root_dir": Path("runs::v2").absolute(),
            **options,
        }

    def resumes_and_validates(run):
        step, trained = job(run, 5, **task("0")), weights_of(run.model)
        run.last_trainer.validate(run.model, run.loader(tokens(12), shuffle=False), verbose=False)
        assert_identical(weights_of(run.model), trained)
        return step

    first_step(**task("0", steps=3, requeue_at=2))
    assert first_step(**task("1", steps=4, requeue_at=3)) == 0
    assert launch("2x1", resumes_and_validates) == [2, 2]


def test_copy_of_a_run_resumes_from_its_newest_checkpoint():
    folder = Path("saves::v2").absolute()
    first_step(steps=4, requeue_at=1, every=4, folder=folder, name="{epoch}-last")
    shutil.move("hpc_ckpt_1.ckpt", "elsewhere")
    shutil.copyfile("elsewhere", "hpc_ckpt_1.ckpt")
    Path("hpc_ckpt_9.ckpt").write_text("another run's, which does not open")
    assert first_step(folder=folder, name="{epoch}-last") == 4


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO], ids=errno.errorcode.get)
def test_storage_error_that_passes_delays_the_resume(code):
    def scenario(run):
        stat, read, failures = os.stat, os.preadv, {"stat": 1, "read": 1}

        def fail_once(kind, function, *args, **kwargs):
            if failures[kind] and (kind == "read" or "last.ckpt" in str(args[0])):
                failures[kind] = 0
                raise OSError(code, os.strerror(code))
            return function(*args, **kwargs)

        os.stat, os.preadv = partial(fail_once, "stat", stat), partial(fail_once, "read", read)
        return job(run, 3), failures

    first_step(steps=2, every=2)
    assert launch("2x1", scenario) == [(2, {"stat": 0, "read": 0})] * 2


def test_last_waits_for_a_save_in_the_background_and_names_other_checkpoints():
    def scenario(run):
        job(run, 1, plugins=[ShardedCheckpointIO(async_save=True)])
        trainer, data = run.last_trainer, run.loader(tokens(12), shuffle=False)
        sys.addaudithook(lambda event, _: time.sleep(0.2) if event == "os.rename" else None)
        validate = partial(trainer.validate, run.model, data, "last", verbose=False)
        trainer.strategy.remove_checkpoint("saves/last.ckpt")
        trainer.save_checkpoint("saves/best.ckpt")
        messages = warnings_of(validate)
        trainer.save_checkpoint("saves/last.ckpt")
        validate()
        return messages, trainer.ckpt_path

    messages, path = launch("2x1", scenario)[0]
    assert any("saves/best.ckpt instead" in message for message in messages)
    assert path.endswith("saves/last.ckpt")
