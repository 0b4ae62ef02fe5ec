"""No good checkpoint is lost to a later save, whatever the weights or the file system do."""

import errno
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.checkpoint import store
from lightning_sharded.checkpoint.storage import retries
from tests.harness import ROOT, assert_refused, command, launch, warnings_of
from tests.integrations.test_fabric import launched
from tests.models import MLP, vectors
from tests.saving import Stamped, train_stamped, whole_step


class Poisons(Callback):
    """One element, which one rank alone holds."""

    def __init__(self, value):
        self.value = value

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 3:
            module.net[1].weight.data[-1, -1] = self.value


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    ("value", "name", "io"),
    [(torch.nan, "NaN", {}), (-torch.inf, "an infinity", {"async_save": True})],
)
def test_weights_that_have_diverged_replace_and_evict_nothing(value, name, io):
    def scenario(run):
        top = ModelCheckpoint("saves", "{step}", save_last=True, every_n_train_steps=1)
        train_stamped(run, 5, [Poisons(value), top], **io)

    assert_refused("2x2", scenario, f"net.1.weight has {name}", "earlier checkpoints are kept")
    assert sorted(os.listdir("saves")) == ["last.ckpt", "step=2.ckpt"]
    assert whole_step("saves/last.ckpt") == whole_step("saves/step=2.ckpt") == 2


@pytest.mark.parametrize("single_file", [False, True])
def test_inspect_names_nan_that_an_earlier_release_saved(single_file, capsys):
    weights = {"a": torch.ones(3).bfloat16(), "b": torch.ones(5), "codes": torch.full((2,), -1)}
    io = ShardedCheckpointIO(single_file=single_file)
    io.save_checkpoint({"state_dict": weights}, "good.ckpt")
    weights["a"][2] = torch.nan
    io.save_checkpoint({"state_dict": weights}, "bad.ckpt")
    command("inspect", "good.ckpt")
    assert "NaN" not in capsys.readouterr().out
    command("inspect", "bad.ckpt")
    assert "NaN: in 1 of the weights and buffers, such as state_dict/a" in capsys.readouterr().out


def test_nan_counts_only_in_trained_weights_that_are_saved():
    def scenario(run):
        fabric, good, bad = launched(run), MLP(), MLP()
        good.register_buffer("unset", torch.tensor([torch.nan]))
        good.frozen = torch.nn.Parameter(torch.full((4,), torch.nan), requires_grad=False)
        good.mask = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
        bad.down_proj.bias.data[0] = torch.nan
        good, bad = fabric.setup(good), fabric.setup(bad)
        fabric.save("a.ckpt", {"good": good})
        with pytest.raises(RuntimeError, match=r"down_proj\.bias has NaN"):
            fabric.save("a.ckpt", {"bad": bad.state_dict()})
        fabric.save("a.ckpt", {"good": good, "bad": bad})

    assert_refused("2x1", scenario, "bad.down_proj.bias has NaN")
    assert Path("a.ckpt").is_file()


def test_saves_on_a_slow_disk_get_names_of_their_own():
    class Improving(Stamped):
        def on_train_batch_start(self, *_):
            self.log("score", -float(self.global_step))

    def scenario(run):
        sys.addaudithook(lambda event, _: time.sleep(0.1) if event == "os.rename" else None)
        best = ModelCheckpoint("saves", "best", "score", save_top_k=2, every_n_train_steps=1)
        options = {"plugins": [ShardedCheckpointIO(async_save=True)], "enable_checkpointing": True}
        run.trainer(callbacks=[best], max_steps=4, **options).fit(
            Improving(), run.loader(vectors())
        )
        return list(best.best_k_models)

    assert sorted(map(whole_step, launch("2x1", scenario)[0])) == [3, 4]
    assert len(os.listdir("saves")) == 2


def failing_removals(run, error, save_last=True):
    def fail(location):
        time.sleep(0.1)
        raise error

    store.remove_checkpoint, retries.PAUSES = fail, (0,)
    top = ModelCheckpoint("saves", "{step}", save_last=save_last, every_n_train_steps=1)
    return warnings_of(lambda: train_stamped(run, 4, [top], async_save=True))


def test_removal_that_storage_refuses_only_warns():
    messages = launch("2x1", partial(failing_removals, error=OSError(errno.EIO, "I/O")))[0]
    assert any("step=1.ckpt could not be removed" in message for message in messages)
    assert whole_step("saves/last.ckpt") == 4


@pytest.mark.parametrize("save_last", [True, False])
def test_other_error_of_a_removal_in_the_background_reaches_all_ranks(save_last):
    """Rank 0 alone removes. With `save_last`, another save is in the queue behind that."""
    scenario = partial(failing_removals, error=LookupError("its own"), save_last=save_last)
    assert_refused("2x1", scenario, "its own", seconds=30)
    assert whole_step("saves/step=2.ckpt") == 2


@pytest.mark.extended
def test_background_save_that_fails_as_python_exits_sets_the_status():
    Path("file").touch()
    script = (
        "from lightning_sharded import ShardedCheckpointIO\n"
        "ShardedCheckpointIO(async_save=True).save_checkpoint({'state_dict': {}}, 'file/a.ckpt')"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    end = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert end.returncode == 1 and b"could not save" in end.stderr


@pytest.mark.parametrize("single_file", [False, True])
def test_first_save_on_nfs_whose_clients_remember_missing_names(single_file):
    """As there, a missing name stays missing on a host until its folder is opened."""

    def scenario(run):
        missing, stat = {os.path.abspath("saves")} if run.rank else set(), os.stat

        def cached_stat(path, **options):
            if any(str(path).startswith(name) for name in missing):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
            return stat(path, **options)

        def revalidate(event, arguments):
            if event == "open" and str(arguments[0]) == os.getcwd():
                missing.clear()

        os.stat = cached_stat
        sys.addaudithook(revalidate)
        train_stamped(run, 1, single_file=single_file)

    launch("2x1", scenario)
    assert whole_step("saves/last.ckpt") == 1


def test_folder_on_a_mounted_bucket_is_refused_before_the_first_step():
    class Fails(Callback):
        def on_train_start(self, *_):
            raise AssertionError("Training has begun.")

    def refuse_folders(event, arguments):
        if event == "os.rename" and os.path.isdir(arguments[0]) and os.listdir(arguments[0]):
            raise OSError(errno.ENOTSUP, "Operation not supported")

    def scenario(run, callbacks=(), **io):
        sys.addaudithook(refuse_folders)
        train_stamped(run, 2, callbacks, **io)

    assert_refused(
        "2x1", partial(scenario, callbacks=[Fails()], single_file=False), "mounted bucket", "gs://"
    )
    assert os.listdir() == []
    launch("2x1", scenario)
    assert whole_step("saves/last.ckpt") == 2
