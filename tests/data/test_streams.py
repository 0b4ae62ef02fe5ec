"""`seed_per_rank`: distinct draws for distinct batches, equal ones on peers, exact resume."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.harness import assert_identical, launch, warnings_of, weights_of
from tests.integrations.test_fabric import launched
from tests.models import Language, Net, tokens


def draw(device):
    return (
        random.random(),
        np.random.rand(),
        torch.rand(()).item(),
        torch.rand((), device=device).item(),
    )


class Sampling(Language):
    def __init__(self):
        super().__init__()
        self.in_steps, self.between_steps = [], []

    def loss(self, batch):
        self.in_steps.append(draw(self.device))
        return super().loss(batch) * (1 + sum(self.in_steps[-1]))

    def predict_step(self, batch, batch_idx):
        self.loss(batch)

    def on_train_batch_start(self, *_):
        self.between_steps.append(draw(self.device))


def fit(run, model, seed_per_rank=True, **options):
    random.seed(0)
    np.random.seed(0)
    options |= {"strategy": {"seed_per_rank": seed_per_rank}, "max_epochs": 2}
    run.fit(model, tokens(36), tokens(24), **options)
    return model


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_distinct_for_distinct_batches_and_exact_after_a_resume():
    def whole_run(run):
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
        model = fit(run, Sampling(), callbacks=[saving], enable_checkpointing=True)
        trained = weights_of(model), model.in_steps[-4:]
        for _ in range(2):
            run.last_trainer.predict(model, run.loader(tokens(12), shuffle=False))
        return model.in_steps, model.between_steps, trained

    def resumed(run):
        model = fit(run, Sampling(), ckpt_path="step=4.ckpt")
        return weights_of(model), model.in_steps[-4:]

    in_steps, between_steps, trained = zip(*launch("2x2", whole_run), strict=True)
    assert in_steps[0] == in_steps[1] and in_steps[2] == in_steps[3]
    for by_generator in zip(*in_steps[0], *in_steps[2], strict=True):
        assert len(set(by_generator)) == len(by_generator)
    assert all(own == between_steps[0] for own in between_steps)
    assert_identical(launch("2x2", resumed), list(trained))


def test_warns_once_of_sampling_from_a_shared_stream_and_not_of_dropout():
    def scenario(run):
        def warnings_for(model, seed_per_rank=False):
            messages = warnings_of(lambda: fit(run, model, seed_per_rank))
            return sum("seed_per_rank=True" in message for message in messages)

        with_dropout = Language(net=nn.Sequential(Net(), nn.Dropout(0.1)))
        counts = [
            warnings_for(Sampling()),
            warnings_for(Sampling(), True),
            warnings_for(with_dropout),
        ]
        torch.manual_seed(run.rank)
        return [*counts, warnings_for(Sampling())]

    assert launch("2x1", scenario)[0] == [1, 0, 0, 0]


def test_fabric_separates_the_streams_at_a_call_and_saves_them():
    def scenario(run):
        fabric = launched(run, {"seed_per_rank": True})
        model = fabric.setup(Net())

        @torch.no_grad()
        def sample():
            model(tokens(2).to(run.device))
            return draw(run.device)

        draws = [sample(), sample()]
        fabric.seed_everything(1)
        draws.append(sample())
        fabric.save("last.ckpt", {"model": model})
        draws.append(sample())
        fabric.load("last.ckpt", {"model": model})
        assert sample() == draws[-1]
        return draws

    draws = launch("2x2", scenario)
    assert draws[0] == draws[1] and draws[2] == draws[3]
    for by_generator in zip(*draws[0], *draws[2], strict=True):
        assert len(set(by_generator)) == len(by_generator)
