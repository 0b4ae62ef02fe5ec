"""Ranks that a parent spawns or forks, also in a notebook. The parent gets the trained weights."""

import os
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from jupyter_client.manager import start_new_kernel
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy, ShardedCheckpointIO, load_full_checkpoint
from tests.checkpoint.test_hugging_face import export
from tests.families import CausalLM, tiny
from tests.harness import (
    ROOT,
    assert_close,
    assert_identical,
    in_tiers,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_pytorch_lightning import Separate
from tests.models import Language, Net, tokens
from tests.saving import QUIET


def in_a_parent(work):
    def scenario(run):
        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            del os.environ[name]
        return work(run)

    return launch(None, scenario, seconds=170)[0]


def trained_alone():
    return reference(lambda run: run.fit(Language(), tokens(), tokens(12)))


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    "start_method", in_tiers(["fork", "forkserver", "spawn"], quick=1, in_ci=1)
)
def test_parent_gets_weights_metrics_and_the_best_path(start_method):
    def parent(run):
        model, best = Language(), ModelCheckpoint(monitor="val_loss")
        strategy = Sharded2DStrategy(start_method=start_method, engine=run.engine)
        options = QUIET | {"enable_checkpointing": True, "max_epochs": 1, "callbacks": [best]}
        trainer = Trainer(strategy=strategy, accelerator="cpu", devices=4, **options)
        trainer.fit(model, DataLoader(tokens(), 6, shuffle=True), DataLoader(tokens(12), 6))
        weights, loss = weights_of(model), trainer.callback_metrics["val_loss"]
        trainer.save_checkpoint("parent.ckpt")
        for path in (best.best_model_path, "parent.ckpt"):
            assert_identical(load_full_checkpoint(path)["state_dict"], weights)
        (tested,) = trainer.test(model, DataLoader(tokens(12), 6), verbose=False)
        return weights, loss.item(), tested["test_loss"]

    expected = trained_alone()
    loss = expected["validation"][-1]["val_loss"].item()
    assert_close(in_a_parent(parent), (expected["weights"], loss, loss))


@pytest.mark.extended
def test_spawn_by_name_under_pytorch_lightning():
    def parent(_):
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, **QUIET}
        model, trainer = (
            Separate(),
            pytorch_lightning.Trainer(strategy="sharded2d_spawn", **options),
        )
        trainer.fit(model, DataLoader(tokens(), 6, shuffle=True))
        return weights_of(model)

    assert_close(in_a_parent(parent), trained_alone()["weights"])


class BuiltLate(Language):
    def configure_model(self):
        self.late = Net(layers=1)


def test_weights_that_the_parent_lacks_and_errors_reach_it():
    def parent(_):
        def fit(model, data):
            options = {"accelerator": "cpu", "devices": 2, "max_steps": 1, **QUIET}
            Trainer(strategy="sharded2d_notebook", **options).fit(model, DataLoader(data, 6))

        with pytest.raises(Exception, match="index out of range"):
            fit(Language(), tokens() + 100)
        return warnings_of(lambda: fit(BuiltLate(), tokens()))

    assert any("load a checkpoint" in message for message in in_a_parent(parent))


def test_save_that_fails_in_the_background_of_a_forked_rank_reaches_the_parent():
    class SavesLast(Language):
        def on_fit_end(self):
            self.trainer.save_checkpoint("file/last.ckpt")

    def parent(_):
        Path("file").touch()
        trainer = Trainer(**IN_NOTEBOOK, **QUIET, plugins=[ShardedCheckpointIO(async_save=True)])
        with pytest.raises(Exception, match="could not save"):
            trainer.fit(SavesLast(), DataLoader(tokens(12), 6))

    in_a_parent(parent)


CELLS = [
    """
import torch, lightning_sharded
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from tests.models import Language, tokens

class InNotebook(Language):
    def on_train_start(self):
        torch.ones(2**20).sum()

torch.set_num_threads(2)
torch.ones(2**20).sum()  # starts OpenMP's threads, which a fork lacks
torch.manual_seed(0)
model = InNotebook()
""",
    'Trainer(strategy="sharded2d", accelerator="cpu", devices=2)',
    *[
        """
trainer = Trainer(strategy="sharded2d_notebook", accelerator="cpu", devices=4, max_epochs=1)
trainer.fit(model, DataLoader(tokens(), 6, shuffle=True))
torch.save(model.state_dict(), "weights.pt")
"""
    ]
    * 2,
]


def test_twice_in_a_row_in_a_jupyter_kernel(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    manager, client = start_new_kernel(env=environment | {"IPYTHONDIR": str(tmp_path)})
    try:
        replies = [
            client.execute(cell, reply=True, stop_on_error=False, timeout=150)["content"]
            for cell in CELLS
        ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply["status"] for reply in replies] == ["ok", "error", "ok", "ok"], replies
    assert "sharded2d_notebook" in replies[1]["evalue"]

    def twice(run):
        run.fit(model := Language(), tokens())
        return run.fit(model, tokens())["weights"]

    assert_close(torch.load(Path("weights.pt")), reference(twice))


IN_NOTEBOOK = {"strategy": "sharded2d_notebook", "accelerator": "cpu", "devices": 2, "max_steps": 1}


def test_parent_of_a_meta_model_keeps_ties_and_has_buffers():
    def parent(_):
        with torch.device("meta"):
            net = tiny("llama", tie_word_embeddings=True).net
        assert net.lm_head.weight is net.model.embed_tokens.weight
        Trainer(**IN_NOTEBOOK, **QUIET).fit(CausalLM(net=net), DataLoader(tokens(12), 6))
        is_tied = net.lm_head.weight is net.model.embed_tokens.weight
        return is_tied, [name for name, buffer in net.named_buffers() if buffer.is_meta]

    assert in_a_parent(parent) == (True, [])


def test_checkpoint_saved_after_fit_exports_as_hf():
    def parent(_):
        trainer = Trainer(**IN_NOTEBOOK, **QUIET)
        trainer.fit(tiny("llama"), DataLoader(tokens(12), 6))
        trainer.save_checkpoint("last.ckpt")

    in_a_parent(parent)
    export()
    assert Path("out/config.json").exists()
