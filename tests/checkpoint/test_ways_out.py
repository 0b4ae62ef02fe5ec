"""Saving and copying a sharded model as one would on one device."""

import copy
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision, TorchCheckpointIO
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from lightning_sharded import Sharded2DStrategy, ShardedCheckpointIO, load_from_checkpoint
from tests.families import tiny, with_lora
from tests.harness import (
    ROOT,
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    weights_of,
)
from tests.models import Language, cross_entropy, tokens
from tests.saving import QUIET


def saved_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("writers", ["all ranks", "rank 0"])
def test_usual_ways_of_saving(writers):
    def scenario(run):
        model = tiny("gpt2")
        run.fit(model, tokens(12))
        if writers == "all ranks" or run.rank == 0:
            torch.save(model.state_dict(), f"{run.rank}.pt")
            untied = {k: v for k, v in model.state_dict().items() if "lm_head" not in k}
            save_file(untied, f"{run.rank}.safetensors")
            model.net.save_pretrained("folder")
        weights = weights_of(model)
        run.last_trainer.strategy.barrier()  # These ranks run no exit handlers.
        return weights

    weights = launch("2x2", scenario)[0]
    last = 3 if writers == "all ranks" else 0
    assert_identical(torch.load(f"{last}.pt", "cpu"), weights)
    assert_identical(
        load_file(f"{last}.safetensors") | {"net.lm_head.weight": weights["net.lm_head.weight"]},
        weights,
    )
    assert_identical(
        {f"net.{k}": v for k, v in saved_model("folder").items()}
        | {"temperature": weights["temperature"]},
        weights,
    )


@pytest.mark.both_engines
@pytest.mark.slow_path("was replaced or resized")
def test_merge_and_unload():
    def scenario(run):
        model, folder = with_lora(tiny("llama")), f"merged-{run.layout}"
        run.fit(model, tokens(24))
        merged = model.net.merge_and_unload()
        merged.save_pretrained(folder)
        logits = merged(tokens(2).to(run.device)).logits.detach().cpu()
        weights = weights_of(merged)
        run.last_trainer.strategy.barrier()
        return logits, weights

    weights = assert_matches_reference("2x2", scenario)[1]
    assert_identical(saved_model("merged-2x2"), weights)


def test_merge_on_one_rank_is_refused():
    def scenario(run):
        model = with_lora(tiny("llama"))
        run.fit(model, tokens(12))
        if run.rank == 0:
            model.net.merge_and_unload()
        run.last_trainer.strategy.barrier()

    assert_refused("2x1", scenario, "on all ranks")


class WithCopies(Language):
    """A reference model that it holds, and an average that it evaluates."""

    def logits(self, net, batch):
        output = net(batch[:, :-1])
        return getattr(output, "logits", output)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.reference = copy.deepcopy(self.net).requires_grad_(False)
            self.student = copy.deepcopy(self.net)
            self.optimizers().add_param_group({"params": list(self.student.parameters())})

    def loss(self, batch):
        logits = self.logits(self.net, batch)
        if not hasattr(self, "reference"):
            return cross_entropy(logits, batch)
        others = self.logits(self.reference, batch) + self.logits(self.student, batch)
        return cross_entropy(logits, batch) + (2 * logits - others).square().mean()


class Average(Callback):
    def on_train_start(self, trainer, module):
        self.net = copy.deepcopy(module.net)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for own, theirs in zip(self.net.parameters(), module.net.parameters(), strict=True):
            own.lerp_(theirs, 0.5)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_deep_copy_is_a_working_sharded_model():
    def scenario(run):
        # GPT-2's attention stores its number of heads, which the original has divided.
        model, average = WithCopies(net=tiny("gpt2", num_hidden_layers=1).net), Average()
        options = {"callbacks": [average], "strategy": {"activation_checkpointing": True}}
        record, batch = run.fit(model, tokens(36), **options), tokens(2).to(run.device)
        for net in (average.net, model.reference) if run.layout else ():
            held = sum(p.to_local().numel() for p in net.parameters())
            assert held < 0.35 * sum(p.numel() for p in net.parameters())
        unpickled = pickle.loads(pickle.dumps(model.net))
        assert {type(p) for p in unpickled.parameters()} == {torch.nn.Parameter}
        unpickled.to(run.device)  # One device's Trainer has moved the model back to the CPU.
        logits = [model.logits(net, batch).detach().cpu() for net in (average.net, unpickled)]
        return record["weights"], logits

    assert_matches_reference("2x2", scenario)


def test_deep_copy_on_one_rank():
    def scenario(run):
        model, logits = Language(), None
        run.fit(model, tokens(12))
        if run.rank == 0:
            alone = copy.deepcopy(model)
            logits = alone(tokens(2)).detach()
        run.fit(model, tokens(12))
        return (logits, alone(tokens(2)).detach()) if run.rank == 0 else None

    assert_close(launch("1x2", scenario)[0], reference(scenario))


SCRIPT = """
import sys, time
import lightning_sharded
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from tests.families import tiny
from tests.models import tokens

model = tiny("gpt2")
trainer = Trainer(strategy="sharded2d", accelerator="cpu", devices=2, max_steps=1, barebones=True)
trainer.fit(model, DataLoader(tokens(), 2))
if trainer.is_global_zero:
    time.sleep(3)
model.net.save_pretrained("folder")
if trainer.is_global_zero:
    print("saved", time.time())
    trainer.save_checkpoint("alone.ckpt")
"""


@pytest.mark.extended
def test_last_lines_of_a_script_may_read_weights_and_cannot_hang(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=170
    )
    assert "must run on all ranks" in result.stderr
    assert time.time() - float(result.stdout.split("saved ")[1]) < 20
    assert saved_model("folder").keys() == tiny("gpt2").net.state_dict().keys()


class Noting(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, *args, **kwargs):
        super().save_checkpoint(checkpoint | {"note": 7}, *args, **kwargs)


def test_another_checkpoint_plugin_gets_whole_tensors():
    def scenario(run):
        run.fit(Language(), tokens(), max_steps=1, plugins=[Noting()])
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        assert torch.load(path)["note"] == 7
        return run.fit(Language(), tokens(), ckpt_path=path, plugins=[AsyncCheckpointIO()])[
            "weights"
        ]

    expected = reference(lambda run: run.fit(Language(), tokens())["weights"])
    assert_close(launch("2x2", scenario)[0], expected)


class ReadsTwice(Language):
    def __init__(self, kind=range):
        super().__init__()
        self.save_hyperparameters()

    @classmethod
    def load_from_checkpoint(cls, path, **kwargs):
        step = torch.load(Path(path), weights_only=False)["global_step"]
        module = super().load_from_checkpoint(path, weights_only=False, **kwargs)
        module.step = step
        return module


def test_load_from_checkpoint_serves_an_override():
    def scenario(run):
        weights = run.fit(ReadsTwice(), tokens(24))["weights"]
        run.last_trainer.save_checkpoint("folder.ckpt")
        return weights

    weights = launch("2x1", scenario)[0]
    module = load_from_checkpoint(ReadsTwice, "folder.ckpt", weights_only=False)
    assert module.step == 2
    assert_identical(weights_of(module), weights)


@pytest.mark.parametrize("precision", [None, "16-mixed"])
def test_copy_of_a_used_strategy_trains_another_model(precision):
    """darts and neuralforecast copy and save their Trainer's arguments after a fit."""

    def scenario(run):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        strategy = Sharded2DStrategy(
            checkpoint_io=ShardedCheckpointIO(async_save=True),
            precision_plugin=MixedPrecision(precision, "cpu", scaler) if precision else None,
        )
        first = Language()
        untrained = copy.deepcopy(first)
        options = QUIET | {"accelerator": "cpu", "devices": 2, "max_epochs": 1}
        options["gradient_clip_val"] = 0.1
        trainer = Trainer(strategy=strategy, **options)
        trainer.fit(first, DataLoader(tokens(12), 3))
        trainer.save_checkpoint("first.ckpt")
        for unused in (copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy))):
            assert unused.lightning_module is None
            second = copy.deepcopy(untrained)
            Trainer(strategy=unused, **options).fit(second, DataLoader(tokens(12), 3))
            assert_identical(weights_of(second), weights_of(first))

    launch("2x1", scenario)
