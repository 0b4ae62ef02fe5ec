"""By default a save is one ordinary file, which all ranks write together."""

import copy
import os
import random
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.utils.serialization
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from lightning_sharded.checkpoint.file import index
from lightning_sharded.checkpoint.storage import commit, retries
from lightning_sharded.comm import progress
from tests.harness import (
    assert_close,
    assert_identical,
    command,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import MLP, Language, adamw, tokens, vectors
from tests.saving import Everything, Stamped, save_after, train_stamped, whole_step


def moments(checkpoint):
    return [state["state"] for state in checkpoint["optimizer_states"]]


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2"])
@pytest.mark.parametrize("async_save", [False, True])
def test_stock_torch_reads_what_the_folder_holds(layout, async_save):
    def save(run):
        for path, kind in (("a.ckpt", "auto"), ("folder.ckpt", False)):
            torch.manual_seed(0)
            io = ShardedCheckpointIO(async_save=async_save, single_file=kind)
            save_after(run, Everything(), 2, path, plugins=[io])
            io.teardown()

    launch(layout, save)
    expected = load_full_checkpoint("folder.ckpt")
    assert zipfile.ZipFile("a.ckpt").testzip() is None
    for mmap in (False, True):
        found = torch.load("a.ckpt", weights_only=True, mmap=mmap)
        assert found.keys() == expected.keys()
        assert_identical(moments(found), moments(expected))
        assert_identical(
            [found["state_dict"], found["extra"]], [expected["state_dict"], expected["extra"]]
        )
    assert_identical(load_full_checkpoint("a.ckpt")["state_dict"], expected["state_dict"])


def test_stock_lightning_loads_and_resumes_it():
    def resume(run):
        return run.fit(Language(adamw), tokens(), ckpt_path="saved.ckpt", max_epochs=2)["weights"]

    launch("2x2", lambda run: save_after(run, Language(adamw), 4))
    assert_close(reference(resume), launch("1x2", resume)[0])
    weights = torch.load("saved.ckpt")["state_dict"]
    assert_identical(weights_of(Language.load_from_checkpoint("saved.ckpt")), dict(weights))
    assert weights["net.embed.weight"].data_ptr() == weights["net.head.weight"].data_ptr()


def test_it_opens_where_our_package_is_missing():
    launch("2x1", lambda run: save_after(run, Everything(), 1))
    script = (
        "import sys, torch; sys.modules['lightning_sharded'] = sys.modules['lightning'] = None\n"
        "print(torch.load('saved.ckpt', weights_only=True)['hyper_parameters'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"{'note': 'first'}\n"


def test_stock_fabric_finds_its_keys_and_we_read_an_edited_copy():
    def state_of(fabric):
        nets = MLP(), MLP()
        model, optimizer = fabric.setup(nets[0], adamw(nets[0]))
        return {"model": model, "other": fabric.setup(nets[1]), "optimizer": optimizer, "step": 0}

    def save(run):
        state = state_of(fabric := launched(run))
        fabric.backward(state["model"](vectors()).square().mean())
        state["optimizer"].step()
        fabric.save("a.ckpt", state | {"step": 5})
        return weights_of(state["model"]), weights_of(state["other"])

    def load(run, rate=0.01):
        torch.manual_seed(1)
        state = state_of(fabric := launched(run))
        fabric.load("a.ckpt", state)
        assert state["optimizer"].param_groups[0]["lr"] == rate
        assert state["step"] == 5 and len(state["optimizer"].state) == len(saved[0])
        return weights_of(state["model"]), weights_of(state["other"])

    saved = launch("1x2", save)[0]
    assert_identical(reference(load), saved)
    edited = torch.load("a.ckpt")
    edited["other"]["down_proj.bias"] = saved[1]["down_proj.bias"] = saved[1]["down_proj.bias"] + 1
    edited["optimizer"] = copy.deepcopy(edited["optimizer"])
    edited["optimizer"]["param_groups"][0]["lr"] = 0.5
    del edited["state_dict"]
    torch.save(edited, "a.ckpt")
    assert_identical(launch("2x1", partial(load, rate=0.5))[0], saved)


def test_a_second_background_save_of_the_same_tensors_in_another_order():
    io, weights = ShardedCheckpointIO(async_save=True), {"a": torch.ones(4), "b": torch.zeros(4)}
    io.save_checkpoint({"state_dict": weights}, "first.ckpt")
    io.save_checkpoint({"state_dict": dict(reversed(weights.items()))}, "second.ckpt")
    io.teardown()
    assert_identical(torch.load("second.ckpt")["state_dict"], weights)


def test_with_torchs_checksums_turned_off():
    checkpoint = {"state_dict": {"a": torch.ones(4)}, "small": torch.tensor(2)}
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        ShardedCheckpointIO().save_checkpoint(checkpoint, "a.ckpt")
    assert zipfile.ZipFile("a.ckpt").testzip() is None
    assert_identical(torch.load("a.ckpt"), checkpoint)


def test_stock_lightning_resumes_a_stateful_loader_in_the_middle_of_an_epoch():
    def fit(run, steps, ckpt_path=None):
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = run.trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(Stamped(), StatefulDataLoader(vectors(), 12 // run.dp), ckpt_path=ckpt_path)

    launch("2x1", partial(fit, steps=2))
    reference(partial(fit, steps=3, ckpt_path="step=2.ckpt"))
    assert whole_step("step=3.ckpt") == 3


def test_tensors_of_every_kind(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 64)
    values = torch.arange(30_000.0).view(100, 300) % 7
    dtypes = (torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn, torch.uint16)
    weights = {str(dtype): values[:9, :5].to(dtype) for dtype in dtypes}
    weights |= {"empty": values[:0], "no columns": values[:, :0], "scalar": values[0, 3].clone()}
    weights |= {"turned": values.T, "one": values[2:3, 1], "conj": values.cfloat().mul(1j).conj()}
    checkpoint = {"state_dict": weights, "large": {"copy": values}, "small": values[0].clone()}
    ShardedCheckpointIO().save_checkpoint(checkpoint, "a.ckpt")
    assert_identical(torch.load("a.ckpt"), checkpoint)
    assert_identical(load_full_checkpoint("a.ckpt"), checkpoint)
    assert Path("a.ckpt").stat().st_size < 4.3 * values.nbytes  # Nothing large is there twice.


def test_a_rank_reads_its_own_rows_and_writers_share_no_page():
    def save(run):
        index.BLOCK_BYTES, written, write = 4096, [], commit.closing

        class Noting:
            def __init__(self, file):
                self.file = file

            def write(self, data):
                written.append((self.file.tell(), len(data)))
                return self.file.write(data)

            def __getattr__(self, name):
                return getattr(self.file, name)

        for module in (commit, sys.modules["lightning_sharded.checkpoint.file.write"]):
            module.closing = lambda file: write(Noting(file))
        train_stamped(run, 1, width=3000)
        return {page for at, n in written for page in range(at >> 16, (at + n - 1 >> 16) + 1)}

    pages = launch("3x1", save)
    assert min(map(len, pages)) > 0.4 * max(map(len, pages)), pages
    assert len(set().union(*pages)) == sum(map(len, pages))

    def resume(run):
        index.BLOCK_BYTES, counts, preadv = 4096, [], os.preadv
        os.preadv = lambda *arguments: counts.append(preadv(*arguments)) or counts[-1]
        train_stamped(run, 1, ckpt_path="saves/last.ckpt", width=3000)
        return sum(counts)

    assert max(launch("2x1", resume)) < 0.55 * Path("saves/last.ckpt").stat().st_size


def test_any_flipped_bit_is_an_error_or_changes_nothing():
    weights = {"a": torch.arange(40.0), "b": torch.ones(3, 3)}
    checkpoint = {"state_dict": weights, "global_step": torch.tensor(3)}
    ShardedCheckpointIO().save_checkpoint(checkpoint, "a.ckpt")
    whole, draw, refused = Path("a.ckpt").read_bytes(), random.Random(0), 0
    for position in range(0, len(whole), 3):
        data = bytearray(whole)
        data[position] ^= 1 << draw.randrange(8)
        Path("a.ckpt").write_bytes(data)
        try:
            found = load_full_checkpoint("a.ckpt")
        except RuntimeError as error:
            assert "a.ckpt" in str(error)
            refused += 1
        else:
            assert_identical(found, checkpoint)
    assert refused > len(whole) / 12


def test_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index, "VERSION", 4)
        ShardedCheckpointIO().save_checkpoint({"state_dict": {}}, "a.ckpt")
    with pytest.raises(RuntimeError, match=r"format version 4.*Upgrade"):
        load_full_checkpoint("a.ckpt")


@pytest.mark.slow_path("the first writes all of it")
@pytest.mark.parametrize("storage", ["a disk on each node", "a copy on each node"])
def test_where_ranks_cannot_share_a_file_the_first_writes_it_all(storage):
    """A mounted bucket gives each host a copy of an open file."""

    def own_copy(path, mode):
        return open(shutil.copy(path, "copy"), mode)

    def scenario(run):
        retries.PAUSES, trainer = (0,), run.trainer(max_steps=1)
        trainer.fit(Stamped(), run.loader(vectors()))
        os.mkdir(f"node{run.rank}")
        os.chdir(f"node{run.rank}")
        path = "/proc/self/cwd/a.ckpt"
        if storage == "a copy on each node":
            sys.modules["lightning_sharded.checkpoint.file.write"].open = own_copy
            path = "../node0/a.ckpt"
        return warnings_of(lambda: trainer.save_checkpoint(path))

    assert "the first writes all of it" in launch("2x1", scenario)[0][0]
    assert whole_step("node0/a.ckpt") == 1 and os.listdir("node0") == ["a.ckpt"]


@pytest.mark.parametrize("single_file", [True, False])
def test_long_saves_loads_and_exports_show_progress(single_file, monkeypatch, capsys):
    io, checkpoint = (
        ShardedCheckpointIO(single_file=single_file),
        {"state_dict": {"a": torch.ones(2**22)}},
    )
    for seconds, is_shown in ((progress.QUIET_SECONDS, False), (0, True)):
        monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
        io.save_checkpoint(checkpoint, "a.ckpt")
        load_full_checkpoint("a.ckpt")
        command("export", "a.ckpt", f"{is_shown}.safetensors")
        shown = capsys.readouterr().err
        assert {word in shown for word in ("Saving a.ckpt", "Loading", "Exporting")} == {is_shown}


def test_unknown_kind_is_refused():
    with pytest.raises(ValueError, match='Use "auto", True or False'):
        ShardedCheckpointIO(single_file="yes")
