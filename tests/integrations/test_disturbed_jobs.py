"""Seeded jobs meet faults and restart on other layouts, and end as if nothing had happened."""

import errno
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.launch import Failure
from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.comm.ending import wait_for_readers
from tests.harness import assert_close, in_tiers, outcomes, reference, weights_of
from tests.integrations.test_faults import enter_slurm
from tests.models import MLP, Regression, adamw, vectors

LAYOUTS = ("1x1", "2x1", "1x2", "3x1", "2x2")
FAULTS = ("kill", "kill in a save", "storage", "error", "nan", "SIGTERM", "requeue")
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.listdir")
STEPS = 7  # of three epochs, whose last batches are short


class Strikes(Callback):
    """One fault on one rank, some batches after the start."""

    def __init__(self, kind, rank, batches, file_events):
        self.kind, self.rank, self.batches, self.file_events = kind, rank, batches, file_events

    def on_before_backward(self, trainer, module, loss):
        self.batches -= 1
        if self.batches or trainer.global_rank != self.rank % trainer.world_size:
            return
        if self.kind == "kill":
            signal.raise_signal(signal.SIGKILL)
        elif self.kind in ("SIGTERM", "requeue") and trainer.world_size > 1:
            signal.raise_signal(signal.SIGTERM if self.kind == "SIGTERM" else signal.SIGUSR1)
        elif self.kind == "nan":
            loss.register_hook(lambda grad: grad * torch.nan)
        elif self.kind in ("kill in a save", "storage"):
            sys.addaudithook(self.on_file_event)
        else:
            raise ArithmeticError

    def on_file_event(self, event, arguments):
        if event in FILE_EVENTS and "saves" in str(arguments[0]):
            self.file_events -= 1
            if self.file_events == 0 and self.kind == "storage":
                raise OSError(errno.EIO, "Input/output error")
            if self.file_events == 0:
                signal.raise_signal(signal.SIGKILL)


def job(run, io=None, every=1, fault=None):
    model, options = Regression(MLP(), adamw), {"max_steps": STEPS, "max_epochs": -1}
    if run.layout:
        enter_slurm(run)
        saver = ModelCheckpoint("saves", every_n_train_steps=every, save_last=True)
        options |= {"callbacks": [saver, *([fault] if fault else ())], "enable_checkpointing": True}
        options["plugins"] = [ShardedCheckpointIO(**io)]
    try:
        run.trainer(**options).fit(model, run.loader(vectors(29)), ckpt_path=run.layout and "last")
        return weights_of(model)
    finally:
        wait_for_readers()  # as in a script that catches its error, and exits


@pytest.mark.parametrize("seed", in_tiers(range(300), quick=1, in_ci=3))
def test_job_ends_with_the_weights_of_an_undisturbed_one(seed):
    draw = random.Random(seed)
    # It stands in for SLURM, which ends the job that it requeues.
    Path("scontrol").write_text("#!/bin/sh\nkill -9 $PPID\n")
    os.chmod("scontrol", 0o755)
    io = {"async_save": draw.random() < 0.5, "single_file": draw.random() < 0.2}
    attempt = partial(job, io=io, every=draw.randint(1, 3))
    for _ in range(draw.randint(1, 2)):
        fault = Strikes(draw.choice(FAULTS), *(draw.randint(1, most) for most in (4, 4, 25)))
        ends = outcomes(draw.choice(LAYOUTS), partial(attempt, fault=fault), seconds=60)
        assert not any(isinstance(end, Failure) and end.kind == "hang" for end in ends), vars(fault)
    expected = reference(job)
    for weights in outcomes(draw.choice(LAYOUTS), attempt):
        assert not isinstance(weights, Failure), weights.trace
        assert_close(weights, expected)
