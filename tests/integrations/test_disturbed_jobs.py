"""Seeded jobs meet faults and restart on other layouts, and end as if nothing had happened."""

import contextlib
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.launch import Failure
from lightning_sharded.comm.ending import wait_for_readers
from tests.disturbed import FAULTS, Strikes, job
from tests.harness import ROOT, Run, assert_close, in_tiers, outcomes, reference, weights_of
from tests.integrations.test_faults import enter_slurm, slurm_variables

LAYOUTS = ("1x1", "2x1", "1x2", "3x1", "2x2")
SECONDS = 90  # after which a job counts as hung


@pytest.fixture(autouse=True)
def _scontrol(_work_in_a_scratch_folder):
    """It stands in for SLURM, which ends the job that it requeues."""
    Path("scontrol").write_text("#!/bin/sh\nkill -9 $PPID\n")
    Path("scontrol").chmod(0o755)


def draw_saves(draw):
    io = {"async_save": draw.random() < 0.5, "single_file": draw.random() < 0.6}
    return {"io": io, "every": draw.randint(1, 3)}


def draw_fault(draw):
    return Strikes(draw.choice(FAULTS), *(draw.randint(1, most) for most in (4, 4, 25)))


def in_a_fork(run, **options):
    if run.layout:
        enter_slurm(run)
    try:
        return weights_of(job(run, **options))
    finally:
        wait_for_readers()  # as in a script that catches its error, and exits


@pytest.mark.parametrize("seed", in_tiers(range(300), quick=1, in_ci=3))
def test_job_ends_with_the_weights_of_an_undisturbed_one(seed):
    draw = random.Random(seed)
    attempt = partial(in_a_fork, **draw_saves(draw))
    for _ in range(draw.randint(1, 2)):
        fault = draw_fault(draw)
        ends = outcomes(draw.choice(LAYOUTS), partial(attempt, fault=fault), SECONDS)
        assert not any(isinstance(end, Failure) and end.kind == "hang" for end in ends), vars(fault)
    expected = reference(in_a_fork)
    for weights in outcomes(draw.choice(LAYOUTS), attempt):
        assert not isinstance(weights, Failure), weights.trace
        assert_close(weights, expected)


def run_script(layout, is_under_srun, catches, **options):
    """Returns the exit statuses and the output, once no rank is left to write any."""
    Path("job.pkl").write_bytes(pickle.dumps((layout, options, catches)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    own |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    own["PYTHONFAULTHANDLER"] = "1"
    size = Run(layout).world_size
    # With no srun, Lightning starts the other ranks from the first.
    started = [slurm_variables(rank, size) for rank in range(size)] if is_under_srun else [{}]
    command = [sys.executable, "-m", "tests.disturbed"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen(command, env=os.environ | own | slurm, start_new_session=True, **pipes)
        for slurm in started
    ]
    try:
        outputs = [rank.communicate(timeout=SECONDS)[0] for rank in ranks]
    except subprocess.TimeoutExpired:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGABRT)  # It prints where each thread is.
        pytest.fail("The job hangs:\n" + "".join(rank.communicate()[0] for rank in ranks))
    return [rank.returncode for rank in ranks], "".join(outputs)


@pytest.mark.parametrize("seed", in_tiers(range(30), quick=0, in_ci=1))
def test_so_does_one_that_starts_and_exits_as_a_script(seed):
    draw = random.Random(seed)
    attempt = partial(
        run_script, is_under_srun=seed % 2, catches=draw.random() < 0.5, **draw_saves(draw)
    )
    statuses, output = attempt(
        draw.choice(("1x2", "1x2", "2x1")), fault=(fault := draw_fault(draw))
    )
    assert any(statuses) or fault.kind != "error", output
    Path("weights.pt").unlink(missing_ok=True)
    statuses, output = attempt(draw.choice(("1x2", "1x2", "2x1", "2x2")))
    assert not any(statuses), output
    assert_close(dict(torch.load("weights.pt")), reference(in_a_fork))
