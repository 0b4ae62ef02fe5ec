"""Backward goes on while a reduction is in flight."""

import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn

from tests.harness import launch
from tests.models import Language, sgd, tokens

STEADY_STEP = 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.in_backward = nn.Linear(16, 16), lambda: None

    def forward(self, x):
        hidden = self.linear(x)
        hidden.register_hook(lambda _: self.in_backward())
        return hidden.tanh()


class Stack(LightningModule):
    """Rank 1 holds back the last layer's gradients until rank 0 has reached the layer before it."""

    def __init__(self):
        super().__init__()
        self.layers, self.was_overtaken = nn.Sequential(Layer(), Layer()), None

    def wait_for_rank_0(self):
        deadline = time.monotonic() + 20
        while not Path("ahead").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.was_overtaken = Path("ahead").exists()

    def training_step(self, batch, batch_idx):
        if batch_idx == STEADY_STEP and self.global_rank == 0:
            self.layers[0].in_backward = Path("ahead").touch
        elif batch_idx == STEADY_STEP:
            self.layers[1].in_backward = self.wait_for_rank_0
        return self.layers(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.both_engines
def test_a_rank_does_not_wait_for_a_reduce_scatter_before_the_next_layer():
    def scenario(run):
        model = Stack()
        trainer = run.trainer({"resident_bytes": "1GB"}, max_steps=STEADY_STEP + 1)
        trainer.fit(model, run.loader(torch.ones(60, 16)))
        return model.was_overtaken

    assert launch("2x1", scenario) == [None, True]


class ProfileOfBackward(Callback):
    def on_before_backward(self, *_):
        self.profile = torch.profiler.profile()
        self.profile.start()

    def on_after_backward(self, *_):
        self.profile.stop()


def test_a_weight_gradient_is_computed_while_the_peers_sum_the_input_gradient():
    start, finish = (f"sharded2d::{a} a split activation" for a in ("reduce", "finish reducing"))

    def scenario(run):
        callback = ProfileOfBackward()
        run.trainer(callbacks=callback, max_steps=1).fit(Language(sgd), run.loader(tokens()))
        events = sorted(callback.profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events if event.name in (start, finish, "aten::mm")]

    names = launch("1x2", scenario)[0]
    finishes = [position for position, name in enumerate(names) if name == finish]
    assert len(finishes) >= 4  # two blocks in each of two layers
    assert all(names[position - 2 : position] == [start, "aten::mm"] for position in finishes)
