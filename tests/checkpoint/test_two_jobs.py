"""Independent jobs that save, remove and load the same path."""

import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.launch import results_of
from tests.harness import assert_refused, launch, reference
from tests.jobs import (
    FIRST,
    OLD,
    SECOND,
    Job,
    ReplacedAfterOpening,
    assert_no_garbage,
    interleave,
    leave_a_save_from_another_host,
    load_at_each_point,
    remove,
    resumed_step,
    save,
    save_tomorrow,
    step_at,
    train_another_job,
)
from tests.saving import train_stamped, whole_step

PATH = "saves/last.ckpt"
CASES = [
    ("folder", "folder", "folder"),
    ("nothing", "folder", "folder"),
    ("file", "folder", "folder"),
    ("folder", "folder", "file"),
    ("folder", "file", "folder"),
    ("folder", "folder", "nothing"),
    ("folder", "nothing", "folder"),
    ("folder", "nothing", "nothing"),
    ("file", "file", "file"),
    ("file", "file", "nothing"),
]


@pytest.mark.parametrize(("before", "first", "second"), CASES)
def test_one_job_runs_at_each_point_of_another(before, first, second):
    reference(lambda _: interleave("saves", before, first, second))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "first", "second"), [*CASES, ("folder", "file", "file")])
def test_both_jobs_pause_at_each_point(before, first, second):
    reference(lambda _: interleave("saves", before, first, second, second_stride=1))


@pytest.mark.parametrize(
    ("before", "after"),
    [("folder", "folder"), ("file", "file"), ("folder", "file"), ("file", "folder")],
)
def test_save_at_each_point_of_a_load(before, after):
    reference(lambda _: load_at_each_point("saves", before, after))


def test_three_trainers_race_for_last_and_top_k():
    jobs = [("2x1", {}), ("1x1", {"async_save": True}), ("1x1", {"single_file": False})]
    everyone_is_ready = multiprocessing.Barrier(4)

    class StartsTogether(Callback):
        def on_train_start(self, *_):
            everyone_is_ready.wait(60)

    class LoadsLast(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step > 2:
                whole_step(PATH)

    def job():
        layout, io = jobs[int(os.environ["RANK"])]
        top = ModelCheckpoint(
            "saves", "{step}", save_last=True, every_n_train_steps=1, enable_version_counter=False
        )
        callbacks = [StartsTogether(), LoadsLast(), top]
        return launch(layout, lambda run: train_stamped(run, 25, callbacks, **io))

    assert results_of(len(jobs), job) == [[25, 25], [25], [25]]
    assert sorted(os.listdir("saves")) == ["last.ckpt", "step=25.ckpt"]
    for path in Path("saves").iterdir():
        assert whole_step(path) == 25
        if path.is_dir():
            files = json.loads((path / "manifest.json").read_text())["files"]
            assert set(os.listdir(path)) == {"manifest.json", *files}


@pytest.mark.parametrize("single_file", [False, True])
def test_ranks_that_opened_different_saves_agree_on_one(single_file):
    train_another_job("saves", OLD, single_file=single_file)
    rank_0_has_read = multiprocessing.Event()

    def scenario(run):
        once = [True]

        def replace_between_the_ranks(frame, event, _):
            if run.rank == 0 and event == "return" and frame.f_code.co_name == "load_pickled":
                rank_0_has_read.set()
            if run.rank == 1 and event == "call" and frame.f_code.co_name == "locate" and once:
                once.clear()
                assert rank_0_has_read.wait(60)
                time.sleep(0.2)
                other.start(partial(train_another_job, "saves", FIRST, single_file=single_file))

        sys.setprofile(replace_between_the_ranks)
        return resumed_step(run, PATH)

    with Job() as other:
        assert launch("2x1", scenario) == [FIRST, FIRST]


def open_checkpoint_files():
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(os.path.realpath("saves"))]


@pytest.mark.parametrize("single_file", [False, True])
def test_resume_outlives_the_files_and_then_closes_them(single_file):
    train_another_job("saves", OLD, single_file=single_file)

    def scenario(run):
        step = resumed_step(run, PATH, ReplacedAfterOpening(other, "saves"))
        return step, open_checkpoint_files()

    with Job() as other:
        assert launch("2x1", scenario) == [(OLD, [])] * 2
    assert whole_step(PATH) == FIRST


def test_with_few_descriptors_a_load_works_or_says_that_it_was_replaced():
    train_another_job("saves", OLD, single_file=False)

    class FewDescriptors(ReplacedAfterOpening):
        def setup(self, stage):
            self.limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            used = len(os.listdir("/dev/fd"))
            resource.setrlimit(resource.RLIMIT_NOFILE, (used + 2, self.limits[1]))

        def on_load_checkpoint(self, checkpoint):
            resource.setrlimit(resource.RLIMIT_NOFILE, self.limits)
            checkpoint["state_dict"]["net.0.bias"].sum()  # Its file is opened for this read.
            self.trainer.strategy.barrier()
            super().on_load_checkpoint(checkpoint)

    def scenario(run):
        resumed_step(run, PATH, FewDescriptors(other, "saves"))

    with Job() as other:
        assert_refused("2x1", scenario, "last.ckpt was replaced")


@pytest.mark.parametrize("action", [save, remove])
def test_folder_with_our_manifest_alone_is_replaced_but_another_programs_is_not(action):
    def scenario(_):
        save(PATH, OLD)
        for file in Path(PATH).glob("*.*.*"):
            file.unlink()
        assert os.listdir(PATH) == ["manifest.json"]
        action(PATH, FIRST)
        assert step_at(PATH) == (FIRST if action is save else None)
        assert_no_garbage(PATH)

        os.mkdir("app")
        for text in ('{"format": "web app"}', '["lightning_sharded"]', "not JSON"):
            Path("app/manifest.json").write_text(text)
            with pytest.raises(RuntimeError, match="not a checkpoint"):
                action("app", FIRST)
            assert [file.read_text() for file in Path("app").iterdir()] == [text]

    reference(scenario)


def test_leftovers_from_another_host_go_after_a_day():
    reference(lambda _: leave_a_save_from_another_host(PATH))


def test_save_that_stalls_for_a_day_never_damages_the_checkpoint():
    def scenario(_):
        with Job() as stalled:
            for point in count():
                shutil.rmtree("saves", ignore_errors=True)
                save(PATH, OLD)
                stalled.start(partial(save, PATH, FIRST), point)
                if not stalled.paused:
                    break
                save_tomorrow(PATH)
                with contextlib.suppress(AssertionError):  # It may fail, since it was given up.
                    stalled.finish()
                assert whole_step(PATH) in (FIRST, SECOND)
                assert_no_garbage(PATH)

    reference(scenario)
