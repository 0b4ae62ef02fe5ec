"""Jobs that share a checkpoint path, for the tests of local folders and of object stores."""

import json
import multiprocessing
import signal
import socket
import sys
import time
import traceback
from functools import partial
from itertools import count

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO
from tests.harness import launch, weights_of
from tests.models import vectors
from tests.saving import Stamped, train_stamped, whole_step

FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.listdir", "os.scandir"}
OLD, FIRST, SECOND = 1, 2, 3  # the step that each job saves


def save(path, step, single_file=False):
    """Files of different steps have their tensors at different offsets."""
    checkpoint = {
        "global_step": step,
        "note": "x" * 200 * step,
        "state_dict": {name: torch.full((64,), step / 1024) for name in "ab"},
        "optimizer_states": [
            {"state": {"a": {"step": torch.tensor(step)}}, "param_groups": [{"params": ["a"]}]}
        ],
    }
    ShardedCheckpointIO(single_file=single_file).save_checkpoint(checkpoint, path)


def remove(path, _=None):
    ShardedCheckpointIO().remove_checkpoint(path)


ACTIONS = {"folder": save, "file": partial(save, single_file=True), "nothing": remove}


class Job:
    """A process that runs one action at a time, and can pause before any file operation."""

    def __enter__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
        self.process.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def start(self, action, pause_at=None):
        """Returns once the job has paused or finished."""
        self.pipe.send((action, pause_at))
        self.wait()

    def finish(self):
        if self.paused:
            self.pipe.send("go on")
            self.wait()
        return self.result

    def wait(self):
        assert self.pipe.poll(60), "the job hangs"
        state, self.result = self.pipe.recv()
        assert state != "failed", self.result
        self.paused = state == "paused"


def serve(pipe):
    countdown = None

    def operation():
        nonlocal countdown
        if countdown == 0:
            countdown = None
            pipe.send(("paused", None))
            pipe.recv()
        elif countdown is not None:
            countdown -= 1

    def on_event(event, arguments):
        if event in FILE_EVENTS and "site-packages" not in str(arguments[0]):
            operation()

    def on_call(frame, event, _):
        # Requests to an object store raise no audit event, nor does torch's mapping of a file.
        if event == "call" and frame.f_code.co_name in ("sync", "_is_zipfile"):
            operation()

    sys.addaudithook(on_event)
    sys.setprofile(on_call)
    while True:
        action, countdown = pipe.recv()
        try:
            reply = "finished", action()
        except Exception:
            reply = "failed", traceback.format_exc()
        countdown = None
        pipe.send(reply)


def step_at(path):
    try:
        return whole_step(path)
    except FileNotFoundError:
        return None
    except RuntimeError as error:
        # On an object store, a first save's files are there before its manifest.
        if "://" in path and "never finished" in str(error):
            return None
        raise


def everything_beside(path):
    fs, folder = fsspec.url_to_fs(path.rpartition("/")[0])
    fs.invalidate_cache()
    found = fs.find(folder, withdirs="://" not in path)
    return {name.removeprefix(f"{folder}/") for name in found if name != folder}


def assert_no_garbage(path):
    found, name = everything_beside(path), path.rpartition("/")[2]
    if f"{name}/manifest.json" in found:
        with fsspec.open(f"{path}/manifest.json") as file:
            found -= {f"{name}/{own}" for own in ("manifest.json", *json.load(file)["files"])}
    assert found <= {name}
    assert not found or step_at(path) is not None


def interleave(folder, before, first, second, first_stride=1, second_stride=None):
    """The first job pauses at each point, and the second runs.

    With `second_stride`, the second pauses too, and the first finishes before it.
    """
    steps = {None if kind == "nothing" else n for kind, n in ((first, FIRST), (second, SECOND))}
    at_any_time = steps | {None if before == "nothing" else OLD}
    rounds = count()

    def one_round(one, other, first_point, second_point):
        path = f"{folder}/{next(rounds)}/last.ckpt"
        ACTIONS[before](path, OLD)
        one.start(partial(ACTIONS[first], path, FIRST), first_point)
        other.start(partial(ACTIONS[second], path, SECOND), second_point)
        paused = one.paused, other.paused
        assert step_at(path) in (at_any_time if other.paused else steps)
        one.finish()
        if other.paused:
            assert step_at(path) in steps
            other.finish()
        assert step_at(path) in steps
        assert_no_garbage(path)
        return paused

    with Job() as one, Job() as other:
        for first_point in count(0, first_stride):
            points = count(first_point % second_stride, second_stride) if second_stride else [None]
            for second_point in points:
                first_paused, second_paused = one_round(one, other, first_point, second_point)
                if not second_paused:
                    break
            if not first_paused:
                break
    assert first_point > 0


def load_at_each_point(folder, before, after, stride=1):
    with Job() as loader, Job() as saver:
        for point in count(0, stride):
            path = f"{folder}/{point}/last.ckpt"
            ACTIONS[before](path, OLD)
            loader.start(partial(whole_step, path), point)
            if not loader.paused:
                break
            saver.start(partial(ACTIONS[after], path, FIRST))
            assert loader.finish() in (OLD, FIRST)
    assert point > 0


def resumed_step(run, path, model=None):
    """The step that this rank resumes from, which all the weights must have too."""
    model, trainer = model or Stamped(), run.trainer(max_steps=OLD, max_epochs=-1)
    trainer.fit(model, run.loader(vectors()), ckpt_path=path)
    for weight in weights_of(model).values():
        assert (weight == trainer.global_step / 1024).all()
    return trainer.global_step


def train_in(folder, run, steps, **io):
    last = ModelCheckpoint(
        folder, save_top_k=0, save_last=True, every_n_train_steps=1, enable_version_counter=False
    )
    train_stamped(run, steps, [last], **io)


def train_another_job(folder, steps, **io):
    launch("1x1", partial(train_in, folder, steps=steps, **io))


class ReplacedAfterOpening(Stamped):
    """Another job saves after the ranks have opened the checkpoint, and before they read it."""

    def __init__(self, job, folder):
        super().__init__()
        self.replace = lambda: job.start(partial(train_another_job, folder, FIRST))

    def on_load_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            self.replace()
        self.trainer.strategy.barrier()


def save_until_the_commit(path, host):
    def die_at_commit(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "Transaction.commit":
            signal.raise_signal(signal.SIGKILL)

    socket.gethostname = lambda: host
    sys.setprofile(die_at_commit)
    save(path, FIRST)


def save_tomorrow(path):
    tomorrow = time.time() + 25 * 60 * 60
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: tomorrow)
        save(path, SECOND)


def leave_a_save_from_another_host(path):
    """Nothing proves that its process is dead, so its files stay for a day."""
    with Job() as elsewhere:
        save(path, OLD)
        tidy = len(everything_beside(path))
        elsewhere.pipe.send((partial(save_until_the_commit, path, "elsewhere"), None))
        elsewhere.process.join(60)
    save(path, SECOND)
    assert len(everything_beside(path)) == tidy + 3  # its marker and its two files
    save_tomorrow(path)
    assert whole_step(path) == SECOND
    assert_no_garbage(path)
