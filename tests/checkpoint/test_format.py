"""A checkpoint of each released format version opens whole. Never write these files again."""

import os
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything

from tests.harness import ROOT, launch, warnings_of
from tests.models import MLP, vectors
from tests.saving import Stamped, whole_step

RELEASED = sorted((ROOT / "tests" / "checkpoints").glob("version*"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_released_checkpoint_resumes(path):
    """Each was saved at 2x2, after two of its epoch's four steps."""

    def scenario(run):
        model, trainer = Stamped(), run.trainer()
        model.net = MLP(6)
        messages = warnings_of(lambda: trainer.fit(model, run.loader(vectors()), ckpt_path=path))
        trainer.save_checkpoint("resumed.ckpt")
        return [message for message in messages if "epoch" in message]

    assert whole_step(path) == 2
    assert launch("3x1", scenario)[0] == []
    assert whole_step("resumed.ckpt") == 4


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_released_checkpoint_restores_the_generators(path):
    class Draws(Stamped):
        def on_train_start(self):
            self.drawn = random.random(), np.random.rand(), torch.rand(()).item()

    def scenario(run):
        seed_everything(os.getpid())  # Each launch has other seeds.
        model = Draws()
        model.net = MLP(6)
        run.trainer(max_steps=3).fit(model, run.loader(vectors()), ckpt_path=path)
        return model.drawn

    assert launch("2x1", scenario) == launch("2x1", scenario)
