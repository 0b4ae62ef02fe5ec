"""An out-of-memory error carries a `plan` command, which runs as it is."""

import shlex

import pytest
import torch
from lightning.fabric import Fabric

from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.fabric import Sharded2DStrategy
from tests.harness import ROOT, command, launch

SIZES = {"vocabulary": 32, "width": 16, "layers": 2, "heads": 2}


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


class Greedy(SmallLlama):
    """Runs out of memory at one place, but only in a real run."""

    place = None

    def configure_model(self):
        if self.place == "start-up":
            allocate_too_much()

    def forward(self, tokens):
        logits = super().forward(tokens)
        if self.place == "forward":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if self.place == "backward":
            logits.register_hook(allocate_too_much)
        if self.place == "a mistake":
            raise RuntimeError("Not about memory.")
        return logits

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        if self.place == "optimizer":
            optimizer.register_step_post_hook(allocate_too_much)
        return optimizer


def greedy_at(place):
    model = Greedy(**SIZES)
    model.place = place
    return model


def notes_of(action, *arguments):
    with pytest.raises(RuntimeError) as caught:
        action(*arguments)
    return getattr(caught.value, "__notes__", [])


def command_in(notes):
    (note,) = notes
    return shlex.split(note.splitlines()[1])


def test_trainer(capsys):
    def scenario(run):
        notes = {}
        for place in ("start-up", "forward", "backward", "optimizer", "a mistake"):
            trainer = run.trainer({"activation_checkpointing": True}, precision="bf16-mixed")
            batches = run.loader(torch.randint(32, (12, 9)))
            notes[place] = notes_of(trainer.fit, greedy_at(place), batches)
        return notes

    notes = launch("2x1", scenario, accelerator="cpu")[1]
    assert notes["a mistake"] == []
    assert "BxT" in command_in(notes["start-up"])
    assert notes["forward"] == notes["backward"] == notes["optimizer"]
    _, *arguments = command_in(notes["forward"])
    assert "--trainer.precision=bf16-mixed" in arguments
    assert "--trainer.strategy.activation_checkpointing=true" in arguments
    command(*arguments)
    text = capsys.readouterr().out
    assert f"{sum(p.numel() for p in Greedy(**SIZES).parameters()):,} parameters" in text
    assert "--batch 6x9 is one rank's batch at 2x1" in text and "That fits" in text


def test_fabric():
    def scenario(_):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=Sharded2DStrategy())
        fabric.launch()

        def train(model):
            model, optimizer = fabric.setup(model, model.configure_optimizers())
            fabric.backward(model(torch.randint(32, (3, 8))).sum())
            optimizer.step()

        notes = [notes_of(train, greedy_at(p)) for p in ("forward", "backward", "optimizer")]
        # What is noted for the command must not fail a batch that has no shape.
        ragged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
        fabric.setup_module(torch.nn.Linear(4, 4))(ragged)
        with torch.device("meta"):
            too_large = torch.nn.Linear(2**28, 2**28)
        return notes, notes_of(fabric.setup_module, too_large)

    in_steps, at_start = launch("2x1", scenario, accelerator="cpu")[0]
    for notes in in_steps:
        assert {"3x8", f"{__name__}.Greedy"} <= set(command_in(notes))
    assert {"BxT", "MODULE.CLASS"} <= set(command_in(at_start))


@pytest.mark.extended
def test_command_of_a_fit_is_reused(monkeypatch):
    monkeypatch.setattr(Greedy, "place", "forward")
    job = [f"--config={ROOT}/configs/demo.yaml", f"--model={__name__}.Greedy"]
    job += ["--trainer.devices=1", "--trainer.num_sanity_val_steps=0"]
    job += ["--trainer.default_root_dir", "my runs"]
    notes = launch(None, lambda _: notes_of(command, "fit", *job, "--ckpt_path", "null"))[0]
    assert command_in(notes)[: len(job) + 3] == ["lightning-sharded", "plan", *job, "--world_size"]
