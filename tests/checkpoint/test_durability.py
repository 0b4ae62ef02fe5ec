"""Nothing is lost: kills, damage, full disks, saves in the background, and untrusted files."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import sys
import threading
import time
import zipfile
import zlib
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor, Shard

from benchmarks.launch import Failure
from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from tests.harness import (
    assert_identical,
    assert_refused,
    command,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.models import Language, adamw, tokens, vectors
from tests.saving import Sharded, Stamped, save_after, save_with, train_stamped, whole_step

FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}
FOLDER = {"single_file": False}
both_kinds = pytest.mark.parametrize("kind", [{}, FOLDER], ids=["file", "folder"])


def step_that_last_finds():
    def scenario(run):
        class Stops(Callback):
            def on_fit_start(self, trainer, module):
                raise StopAsyncIteration(trainer.ckpt_path)

        try:
            train_stamped(run, 100, [Stops()], ckpt_path="last")
        except StopAsyncIteration as stop:
            return stop.args[0]

    path = launch("1x1", scenario)[0]
    return path and whole_step(path)


@both_kinds
@pytest.mark.parametrize(
    ("before", "victim"),
    [
        ("its kind", 0),
        ("its kind", 1),
        pytest.param("the other kind", 0, marks=pytest.mark.extended),
        pytest.param("nothing", 0, marks=pytest.mark.slow),
    ],
)
def test_kill_at_each_point_of_a_save(before, victim, kind):
    if before != "nothing":
        earlier = kind if before == "its kind" else {} if kind else FOLDER
        launch("2x1", partial(train_stamped, steps=1, **earlier))
    os.makedirs("saves", exist_ok=True)
    shutil.copytree("saves", "pristine")

    def scenario(run, point):
        trainer = run.trainer(max_steps=2, plugins=[ShardedCheckpointIO(**kind)])
        trainer.fit(Stamped(), run.loader(vectors()))
        events = count()

        def kill_at_point(event, arguments):
            own = event in FILE_EVENTS and not str(arguments[0]).endswith((".py", ".pyc"))
            if own and trainer.is_saving and run.rank == victim and next(events) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        trainer.is_saving = True
        sys.addaudithook(kill_at_point)
        trainer.save_checkpoint("saves/last.ckpt")
        trainer.is_saving = False

    found = []
    for point in count():
        shutil.rmtree("saves")
        shutil.copytree("pristine", "saves")
        ends = outcomes("2x1", partial(scenario, point=point))
        found.append(step_that_last_finds())
        if found[-1] is not None:
            assert whole_step("saves/last.ckpt") == found[-1]
        if not isinstance(ends[victim], Failure):
            break
        assert ends[victim].kind == "killed" and ends[1 - victim].kind != "hang"
        if point % 4 == 3:
            launch("1x1", partial(train_stamped, steps=1, **kind))
            assert os.listdir("saves") == ["last.ckpt"]
            assert not kind or len(os.listdir("saves/last.ckpt")) == 3
    old = None if before == "nothing" else 1
    assert found == [old] * found.count(old) + [2] * found.count(2)
    assert found[0] == old and found[-1] == 2


@both_kinds
def test_rank_lost_during_a_background_save_leaves_none_waiting(kind):
    def scenario(run):
        def die_in_the_save(frame, event, _):
            if frame.f_code.co_name == "gather_to_first":
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)

        if run.rank == 3:
            threading.setprofile(die_in_the_save)
        trainer = run.trainer(max_steps=1, plugins=[ShardedCheckpointIO(async_save=True, **kind)])
        trainer.fit(Stamped(), run.loader(vectors()))
        trainer.save_checkpoint("a.ckpt")
        if run.rank == 0:  # It trains on, while rank 1 waits for the save before it leaves.
            torch.distributed.recv(torch.empty(1), src=1)
        trainer.strategy.checkpoint_io.teardown()

    ends = outcomes("2x2", scenario, seconds=30, accelerator="cpu")
    assert [end.kind for end in ends] == ["RuntimeError"] * 3 + ["killed"]


@pytest.mark.slow
@both_kinds
def test_a_hundred_random_kills(kind):
    seeds, step = random.Random(0), 0
    for _ in range(100):
        victim, delay, background = seeds.randrange(4), seeds.uniform(0, 0.6), seeds.random() < 0.5

        def scenario(run, victim=victim, delay=delay, background=background):
            class Kills(Callback):
                def on_train_start(self, *_):
                    if run.rank == victim:
                        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

            train_stamped(
                run, 10**6, [Kills()], "last", width=20_000, async_save=background, **kind
            )

        assert "hang" not in [end.kind for end in outcomes("2x2", scenario)]
        if step or os.path.exists("saves/last.ckpt"):
            earlier, step = step, whole_step("saves/last.ckpt")
            assert step >= earlier
    assert step > 20


def flip(file, position=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    file.write_bytes(data)


def flip_in(file, name):
    record = zipfile.ZipFile(file).getinfo(f"archive/{name}")
    flip(file, record.header_offset + record.file_size)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.rank1.bin", flip),
        ("*.rank1.bin", partial(flip, position=-1)),
        ("*.rank0.bin", lambda file: os.truncate(file, 100)),
        ("*.rank1.bin", Path.unlink),
        (
            "*.rank1.bin",
            lambda file: shutil.copy(next(Path("other.ckpt").glob("*rank1.bin")), file),
        ),
        ("*.rest.pt", flip),
        ("manifest.json", flip),
        ("manifest.json", Path.unlink),
        ("", partial(flip, position=100)),
        ("", partial(flip_in, name="sharded2d/checksums")),
        ("", partial(flip_in, name="sharded2d/index.json")),
        ("", partial(flip_in, name="sharded2d/rest.pt")),
        ("", lambda file: os.truncate(file, file.stat().st_size - 50)),
    ],
    ids=[
        "flipped",
        "index",
        "truncated",
        "missing",
        "foreign",
        "rest",
        "manifest",
        "no manifest",
        *(f"{part} of a file" for part in ("tensor", "checksums", "index", "rest", "end")),
    ],
)
def test_damage_is_named_on_all_ranks_before_any_weight_changes(pattern, damage):
    def save(run):
        for steps, path in ((1, "saved.ckpt"), (2, "other.ckpt")):
            io = ShardedCheckpointIO(single_file=not pattern)
            save_after(run, Language(adamw), steps, path, plugins=[io])

    launch("2x1", save)
    file = next(Path("saved.ckpt").glob(pattern)) if pattern else Path("saved.ckpt")
    damage(file)

    def scenario(run):
        model = Language(adamw)
        before = weights_of(model)
        with pytest.raises(RuntimeError, match=file.name):
            run.fit(model, tokens(), ckpt_path="saved.ckpt")
        assert_identical(weights_of(model), before)

    launch("2x1", scenario)
    with pytest.raises(SystemExit, match=file.name):
        command("inspect", "saved.ckpt")


def test_newer_format_is_refused_and_a_resaved_manifest_is_not():
    launch("1x1", partial(train_stamped, steps=1, **FOLDER))
    file = Path("saves/last.ckpt/manifest.json")
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert whole_step("saves/last.ckpt") == 1
    file.write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(RuntimeError, match=r"format version 3.*Upgrade"):
        load_full_checkpoint("saves/last.ckpt")


def test_shape_that_no_tensor_can_have_is_damage():
    ShardedCheckpointIO(**FOLDER).save_checkpoint(
        {"state_dict": {"empty": torch.zeros(0, 1, 1)}}, "a.ckpt"
    )
    file = Path("a.ckpt/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["tensors"]["state_dict/empty"]["shape"] = [0, 2**61, 2**61]
    body = {key: manifest[key] for key in manifest.keys() - {"format", "version", "crc32"}}
    manifest["crc32"] = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    file.write_text(json.dumps(manifest))
    with pytest.raises(RuntimeError, match="is damaged: no tensor can have the shape"):
        load_full_checkpoint("a.ckpt")


@both_kinds
@pytest.mark.parametrize(("rank", "async_save"), [(0, False), (1, False), (1, True)])
def test_full_disk_raises_on_all_ranks_and_keeps_the_previous_checkpoints(rank, async_save, kind):
    def scenario(run):
        class FillsDisk(Callback):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step == 2 and run.rank == rank:
                    trainer.strategy.checkpoint_io.teardown()
                    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

        top = ModelCheckpoint("saves", "{step}", save_last=True, every_n_train_steps=1)
        train_stamped(run, 5, [FillsDisk(), top], width=1000, async_save=async_save, **kind)

    assert_refused("2x1", scenario, "File too large", "saves/")
    assert sorted(os.listdir("saves")) == ["last.ckpt", "step=2.ckpt"]
    assert whole_step("saves/last.ckpt") == whole_step("saves/step=2.ckpt") == 2


def test_unwritable_path_and_foreign_folder_are_left_alone():
    Path("work").mkdir()
    Path("work/thesis.txt").write_text("years")
    for path, phrase in (("work", "not a checkpoint"), ("work/thesis.txt/a.ckpt", "thesis.txt")):
        assert_refused("2x1", partial(save_after, model=Language(), steps=1, path=path), phrase)
    with pytest.raises(RuntimeError, match="not a checkpoint"):
        ShardedCheckpointIO().remove_checkpoint("work")
    assert [(p.name, p.read_text()) for p in Path("work").iterdir()] == [("thesis.txt", "years")]


def test_folder_that_ranks_do_not_share_is_found_at_the_save():
    def scenario(run):
        trainer = run.trainer(max_steps=1, plugins=[ShardedCheckpointIO(**FOLDER)])
        trainer.fit(Stamped(), run.loader(vectors()))
        os.mkdir(f"node{run.rank}")
        os.chdir(f"node{run.rank}")
        trainer.save_checkpoint("/proc/self/cwd/a.ckpt")

    assert_refused("2x1", scenario, "all nodes share")


@pytest.mark.parametrize("save_last", [True, "link"])
@both_kinds
def test_async_save_with_top_k_and_last(save_last, kind):
    def scenario(run):
        problems, busy = [], []

        def slow_disk_and_audit(event, arguments):
            in_background = threading.current_thread() is not threading.main_thread()
            if event == "open" and str(arguments[0]).endswith((".bin", "/file")) and in_background:
                time.sleep(0.3)
            if event == "os.rename" and os.path.basename(arguments[0]).startswith("step="):
                # The one that goes is the third of three: its successor is there already.
                if len(list(Path("saves").glob("step=*/manifest.json" if kind else "step=*"))) != 3:
                    problems.append(f"{arguments[0]} went early")
                if os.path.realpath("saves/last.ckpt") == arguments[0]:
                    problems.append("the link dangles")
            if event == "os.symlink" and not Path("saves", arguments[0]).exists():
                problems.append("a link to nothing")

        class SeesWriter(Callback):
            def on_train_batch_start(self, trainer, *_):
                busy.append(not Path(f"saves/step={trainer.global_step}.ckpt").exists())

        sys.addaudithook(slow_disk_and_audit)
        top = ModelCheckpoint(
            "saves",
            "{step}",
            "step",
            save_top_k=2,
            mode="max",
            save_last=save_last,
            every_n_train_steps=1,
        )
        steps = train_stamped(run, 5, [SeesWriter(), top], async_save=True, **kind)
        return problems, all(busy), Path(top.best_model_path).name, steps

    assert launch("2x1", scenario) == [([], save_last is True, "step=5.ckpt", 5)] * 2
    steps = {name: whole_step(f"saves/{name}") for name in os.listdir("saves")}
    assert steps == {"step=4.ckpt": 4, "step=5.ckpt": 5, "last.ckpt": 5}


def test_link_outlives_the_checkpoint_that_it_points_to():
    def scenario(run):
        dangling = []
        link = Path("saves/last.ckpt")
        sys.addaudithook(
            lambda event, _: (
                event == "os.remove" and dangling.append(link.is_symlink() and not link.exists())
            )
        )
        train_stamped(
            run, 3, [ModelCheckpoint("saves", "{step}", save_last="link", every_n_train_steps=1)]
        )
        return dangling

    assert set(launch("2x1", scenario)[0]) == {False}
    assert sorted(os.listdir("saves")) == ["last.ckpt", "step=3.ckpt"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


def test_loading_runs_no_code_unless_trusted():
    class Carries(Language):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["payload"] = Payload()

    launch("1x1", lambda run: save_after(run, Carries(), 1, "ours.ckpt"))
    reference(lambda run: save_after(run, Carries(), 1, "plain.ckpt"))
    launch("2x1", lambda run: save_with(run, ModelParallelStrategy(2, 1), Sharded()))
    Path("theirs.ckpt/.metadata").write_bytes(pickle.dumps(Payload()))
    for path in ("ours.ckpt", "plain.ckpt", "theirs.ckpt"):
        resume = partial(save_after, model=Language(), steps=2, ckpt_path=path)
        assert_refused("2x1", resume, path, "weights_only=False")
        assert not os.path.exists("code ran")

    def trusting(run, io, **call):
        trainer = run.trainer(plugins=[ShardedCheckpointIO(**io)])
        trainer.fit(Language(), run.loader(tokens()), ckpt_path="ours.ckpt", **call)
        os.rmdir("code ran")

    launch("1x1", partial(trusting, io={}, weights_only=False))
    launch("1x1", partial(trusting, io={"weights_only": False}))


@pytest.mark.parametrize("folder", ["my runs/été [1]*", "runs/gpt::v2"])
@both_kinds
def test_odd_characters_in_paths(folder, kind):
    def scenario(run):
        top = ModelCheckpoint(folder, "{step} $x", every_n_train_steps=1)
        train_stamped(run, 2, [top], **kind)
        saved = os.listdir(folder)
        return saved, train_stamped(run, 3, [top], ckpt_path=top.best_model_path, **kind)

    assert launch("2x1", scenario)[0] == (["step=2 $x.ckpt"], 3)
    assert whole_step(f"{folder}/step=3 $x.ckpt") == 3


@both_kinds
def test_sharded_tensor_that_only_one_rank_saves_is_whole_in_the_checkpoint(kind):
    class Lopsided(Language):
        def on_save_checkpoint(self, checkpoint):
            if self.trainer.is_global_zero:
                checkpoint["copy"] = self.net.embed.weight.detach().clone()

    weights = launch(
        "2x1", lambda run: save_after(run, Lopsided(), 1, plugins=[ShardedCheckpointIO(**kind)])
    )[0]["weights"]
    assert torch.equal(load_full_checkpoint("saved.ckpt")["copy"], weights["net.embed.weight"])


@both_kinds
def test_dtensor_of_the_users_own_that_only_one_rank_saves_is_refused(kind):
    class Lopsided(Language):
        def on_save_checkpoint(self, checkpoint):
            if self.trainer.is_global_zero:
                mesh = self.device_mesh["data_parallel"]
                checkpoint["copy"] = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])

    assert_refused(
        "2x1",
        lambda run: save_after(run, Lopsided(), 1, plugins=[ShardedCheckpointIO(**kind)]),
        "pieces of copy",
    )
    assert os.listdir() == []
