"""s3://, against a server on loopback."""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import pytest
import s3fs
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from lightning_sharded.init.errors import CheckpointError
from tests.harness import assert_identical, assert_refused, launch, outcomes, reference
from tests.jobs import (
    FIRST,
    OLD,
    SECOND,
    Job,
    ReplacedAfterOpening,
    everything_beside,
    interleave,
    leave_a_save_from_another_host,
    load_at_each_point,
    resumed_step,
    save,
    train_another_job,
)
from tests.models import Language, adamw, tokens, vectors
from tests.saving import Stamped, save_after, train_stamped, whole_step


@pytest.fixture
def bucket(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    start = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(start, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            # In a child, since the client's thread would not survive later forks.
            reference(lambda _: s3fs.S3FileSystem().mkdir("runs"))
            yield "s3://runs/a b"
        finally:
            server.terminate()


def top_and_last(folder):
    return ModelCheckpoint(
        folder, "{step}", save_last=True, every_n_train_steps=1, enable_version_counter=False
    )


@pytest.mark.parametrize("io", [{}, {"async_save": True}, {"single_file": True}], ids=str)
def test_save_overwrite_remove_and_resume(bucket, io):
    def train(run, steps, ckpt_path=None):
        return train_stamped(run, steps, [top_and_last(bucket)], ckpt_path, **io)

    launch("2x1", partial(train, steps=2))
    assert launch("3x1", partial(train, steps=3, ckpt_path=f"{bucket}/last.ckpt")) == [3] * 3
    assert reference(lambda _: whole_step(f"{bucket}/last.ckpt")) == 3
    objects = reference(lambda _: s3fs.S3FileSystem().find(bucket))
    assert {name.split("/")[2] for name in objects} == {"last.ckpt", "step=3.ckpt"}
    assert len(objects) == (2 if "single_file" in io else 2 * 5)


def die_at_commit(frame, event, _):
    if event == "call" and frame.f_code.co_qualname == "Transaction.commit":
        signal.raise_signal(signal.SIGKILL)


def save_all_but_the_manifest(source, target):
    def work(_):
        checkpoint = load_full_checkpoint(source)
        sys.setprofile(die_at_commit)
        ShardedCheckpointIO().save_checkpoint(checkpoint, target)

    assert outcomes(None, work)[0].kind == "killed"


class FirstStep(Callback):
    def on_train_start(self, trainer, module):
        self.step = trainer.global_step


@pytest.mark.parametrize("where", ["dirpath", "default_root_dir"])
def test_last_is_the_newest_whole_checkpoint(bucket, where):
    def train(run, steps, ckpt_path="last"):
        first, folder = FirstStep(), f"{bucket}/checkpoints" if where == "dirpath" else None
        last = ModelCheckpoint(folder, save_top_k=0, save_last=True, every_n_train_steps=1)
        options = {"default_root_dir": None if folder else bucket, "enable_checkpointing": True}
        trainer = run.trainer(callbacks=[first, last], max_steps=steps, **options)
        trainer.fit(Stamped(), run.loader(vectors()), ckpt_path=ckpt_path)
        return first.step

    assert launch("2x1", partial(train, steps=1)) == [0, 0]
    launch("1x1", partial(train, steps=2, ckpt_path=None))  # Another run saves last-v1.ckpt.
    save_all_but_the_manifest(
        f"{bucket}/checkpoints/last.ckpt", f"{bucket}/checkpoints/last-v2.ckpt"
    )
    assert launch("2x1", partial(train, steps=3)) == [2, 2]
    assert reference(lambda _: whole_step(f"{bucket}/checkpoints/last-v1.ckpt")) == 3


class Answers500(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(500)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_storage_errors_are_never_read_as_no_checkpoint(bucket):
    def resume(run, failing_rank):
        server = HTTPServer(("127.0.0.1", 0), Answers500)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        broken = {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        os.environ["AWS_MAX_ATTEMPTS"], s3fs.S3FileSystem.retries = "1", 1
        options = broken if run.rank == failing_rank else None
        first = FirstStep()
        train_stamped(run, 2, [first, top_and_last(bucket)], "last", storage_options=options)
        return first.step

    def resume_after_two_failures(run):
        original, failures = s3fs.S3FileSystem._call_s3, [OSError(errno.EREMOTEIO, "500")] * 2

        async def request(fs, method, *args, **options):
            if "last.ckpt" in options.get("Key", "") and failures and run.rank == 0:
                raise failures.pop()
            return await original(fs, method, *args, **options)

        s3fs.S3FileSystem._call_s3 = request
        return resume(run, failing_rank=None), failures

    launch("2x1", lambda run: train_stamped(run, 1, [top_and_last(bucket)]))
    for rank in (0, 1):
        assert_refused("2x1", partial(resume, failing_rank=rank), "Internal Server Error")
    assert reference(lambda _: whole_step(f"{bucket}/last.ckpt")) == 1
    (step, failures), _ = launch("2x1", resume_after_two_failures)
    assert (step, failures) == (1, [])


def test_requeued_job_passes_over_a_save_that_was_killed(bucket):
    def requeued(run):
        slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0, "JOB_ID": 77, "JOB_NAME": "train"}
        slurm |= {"PROCID": run.rank, "LOCALID": run.rank}
        os.environ.update({f"SLURM_{key}": str(value) for key, value in slurm.items()})
        first = FirstStep()
        trainer = run.trainer(callbacks=[first], max_steps=2, default_root_dir=bucket)
        trainer.fit(Stamped(), run.loader(vectors()))
        return first.step, trainer.ckpt_path

    def save_first(run):
        train_stamped(run, 1)
        run.last_trainer.save_checkpoint(f"{bucket}/hpc_ckpt_1.ckpt")

    launch("1x1", lambda run: train_stamped(run, 1))
    save_all_but_the_manifest("saves/last.ckpt", f"{bucket}/hpc_ckpt_2.ckpt")
    assert launch("2x1", requeued) == [(0, None)] * 2
    launch("2x1", save_first)
    assert launch("2x1", requeued) == [(1, f"{bucket}/hpc_ckpt_1.ckpt")] * 2


def test_resume_fetches_joined_ranges_in_parallel(bucket):
    def resume(run):
        original, under_way, requests = s3fs.S3FileSystem._call_s3, [], []

        async def slow_request(fs, method, *args, **options):
            if method != "get_object" or not options["Key"].endswith(".bin"):
                return await original(fs, method, *args, **options)
            under_way.append(options)
            requests.append(len(under_way))
            await asyncio.sleep(0.2)
            under_way.pop()
            return await original(fs, method, *args, **options)

        s3fs.S3FileSystem._call_s3 = slow_request
        record = run.fit(Language(adamw), tokens(), ckpt_path=f"{bucket}/saved.ckpt", max_steps=1)
        return record["weights"], requests

    saved = launch("2x2", lambda run: save_after(run, Language(adamw), 1, f"{bucket}/saved.ckpt"))
    weights, requests = launch("1x1", resume)[0]
    assert_identical(weights, saved[0]["weights"])
    # Each of four files is asked once each for its index, the weights and the optimizer's state.
    assert (len(requests), max(requests)) == (12, 4)


def test_kill_before_the_manifest_keeps_the_old_checkpoint(bucket):
    def scenario(run):
        train_stamped(run, 1, [top_and_last(bucket)])
        trainer = run.last_trainer
        trainer.fit_loop.epoch_loop.max_steps = 2
        trainer.callbacks.clear()
        trainer.fit(trainer.lightning_module, trainer.train_dataloader)

        sys.setprofile(die_at_commit)
        trainer.save_checkpoint(f"{bucket}/last.ckpt")

    assert outcomes("2x1", scenario)[0].kind == "killed"
    assert (
        len(reference(lambda _: s3fs.S3FileSystem().find(f"{bucket}/last.ckpt"))) == 7 + 1
    )  # a marker
    assert reference(lambda _: whole_step(f"{bucket}/last.ckpt")) == 1
    launch("2x1", lambda run: train_stamped(run, 2, [top_and_last(bucket)]))
    assert len(reference(lambda _: s3fs.S3FileSystem().find(f"{bucket}/last.ckpt"))) == 4


@pytest.mark.parametrize(
    ("before", "first", "second", "stride"),
    [
        ("folder", "folder", "folder", 4),
        pytest.param("folder", "folder", "folder", 1, marks=pytest.mark.slow),
        pytest.param("nothing", "folder", "folder", 1, marks=pytest.mark.slow),
        pytest.param("folder", "folder", "nothing", 1, marks=pytest.mark.slow),
    ],
)
def test_one_job_runs_at_each_request_of_another(bucket, before, first, second, stride):
    reference(lambda _: interleave(bucket, before, first, second, stride))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["folder", "nothing"])
def test_both_jobs_pause_between_requests(bucket, first):
    reference(lambda _: interleave(bucket, "folder", first, "folder", 2, 3), seconds=600)


@pytest.mark.slow
def test_save_at_each_request_of_a_load(bucket):
    reference(lambda _: load_at_each_point(bucket, "folder", "folder"))


@pytest.mark.slow
def test_file_and_folder_that_race_for_a_new_name_leave_one_checkpoint(bucket):
    """The later one is refused if it sees the other, since neither can replace the other."""

    def scenario(_):
        with Job() as file_job:
            for point in count():
                path = f"{bucket}/{point}/last.ckpt"
                file_job.start(partial(save, path, FIRST, single_file=True), point)
                if not file_job.paused:
                    break
                with contextlib.suppress(CheckpointError):
                    save(path, SECOND)
                try:
                    file_job.finish()
                except AssertionError as failure:
                    assert "is a folder" in str(failure)
                step = whole_step(path)
                assert len(everything_beside(path)) == {FIRST: 1, SECOND: 3}[step]
                save(path, OLD, single_file=step == FIRST)

    reference(scenario)


def test_resume_says_that_another_job_replaced_the_checkpoint(bucket):
    train_another_job(bucket, OLD)

    def scenario(run):
        resumed_step(run, f"{bucket}/last.ckpt", ReplacedAfterOpening(other, bucket))

    with Job() as other:
        assert_refused("2x1", scenario, "last.ckpt was replaced")


@pytest.mark.slow
def test_leftovers_from_another_host_go_after_a_day(bucket):
    reference(lambda _: leave_a_save_from_another_host(f"{bucket}/last.ckpt"))
