"""Ranks that differ never hang, and are never silently wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from tests.harness import (
    assert_close,
    assert_matches_reference,
    assert_refused,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.models import MLP, WIDTH, Language, Regression, adamw, sgd, tokens, vectors

pytestmark = pytest.mark.both_engines


class Listed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def unequal_share(run, samples):
    """The first data-parallel rank gets one sample, and the last all the rest."""
    return samples if run.dp == 1 else [samples[:1], samples[1:]][run.dp_rank]


@pytest.mark.parametrize("layout", ["2x1", "2x2"])
@pytest.mark.parametrize("budget", ["auto", 25_000, 0])
@pytest.mark.also_simulated
def test_evaluation_with_unequal_batches_and_forward_calls(layout, budget):
    class Generates(Language):
        def __init__(self):
            super().__init__(layers=3)
            self.total = SumMetric()

        def predict_step(self, sample, batch_idx):
            grown = self.net.generate(sample[None], steps=1 + int(sample[0]) % 4)
            return F.linear(self.net.embed(grown), self.net.embed.weight).sum() / 100

        def validation_step(self, sample, batch_idx):
            value = self.predict_step(sample, batch_idx)
            self.total.update(value)
            self.log("val_total", self.total)
            self.log("val_mean", value, sync_dist=True, on_step=True, on_epoch=True, batch_size=1)

        test_step = validation_step

    def scenario(run):
        model, trainer = Generates(), run.trainer({"resident_bytes": budget})
        loader = DataLoader(Listed(unequal_share(run, tokens(5))), batch_size=None)
        trainer.fit(model, run.loader(tokens(24)), loader)
        logged = [float(trainer.callback_metrics[key]) for key in ("val_total", "val_mean_epoch")]
        tested = trainer.test(model, loader, verbose=False)
        predicted = trainer.predict(model, loader)
        return (
            logged,
            tested,
            trainer.strategy.gather_predictions(predicted) if run.layout else predicted,
        )

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("layout", ["2x1", "2x2", "3x1"])
@pytest.mark.every_layout
@pytest.mark.also_simulated
def test_training_ranks_that_take_different_branches(layout):
    routes = [[0, 1, 2], [2], [1, 0], [0, 0]]

    class ByData(Language):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(row[None], route=routes[row[0] % 4]) for row in batch) / len(batch)

    def scenario(run):
        trainers = [
            (run.trainer(accumulate_grad_batches=n), make) for n, make in ((1, adamw), (2, sgd))
        ]
        models = [ByData(make, layers=4) for _, make in trainers]
        for (trainer, _), model in zip(trainers, models, strict=True):
            trainer.fit(model, run.loader(tokens(24), global_batch=6))
        return [weights_of(model) for model in models]

    assert_matches_reference(layout, scenario)


def test_experts_of_one_layer_that_only_some_ranks_use():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.never = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.gain = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            choices = (self.a, self.b, lambda row: self.c(row) * self.gain)
            return torch.stack([choices[row[:3].argmax()](row) for row in x])

    def scenario(run):
        model = Regression(nn.Sequential(Experts(), MLP(), Experts()), adamw)
        run.trainer().fit(model, run.loader(vectors(12), global_batch=2))
        return weights_of(model)

    assert_matches_reference("2x1", scenario)


@pytest.mark.one_engine_will_do
def test_sync_in_a_hook_on_only_some_ranks_is_an_error():
    class Lopsided(Language):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1:
                self.all_gather(1.0)

    assert_refused(
        "2x1",
        lambda run: run.trainer().fit(Lopsided(), run.loader(tokens())),
        "rank 0: the next training batch; rank 1: all_gather",
    )


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.one_engine_will_do
def test_sampling_on_rank_zero_alone_works_or_is_an_error(hook):
    def scenario(run):
        model, samples = Language(), []

        def sample(*_):
            if model.trainer.is_global_zero:
                samples.append(model.net.generate(tokens(1).to(model.device), 2).cpu())

        setattr(model, hook, sample)
        run.fit(model, tokens(24), max_epochs=2)
        return samples

    assert_close(launch("2x1", scenario)[0], reference(scenario))
    assert_refused("1x2", scenario, "rank 0: a call of net.embed", "is_global_zero")
    ends = outcomes("2x2", scenario)
    assert "is_global_zero" in ends[0].message
    assert "hang" not in [end.kind for end in ends]


@pytest.mark.parametrize("layout", ["2x1", "2x2"])
def test_ranks_that_leave_a_steady_route(layout):
    """After steady steps the ranks no longer ask before each collective."""
    usual = [0, 1, 2]
    # By step, the routes of the two halves of the batch. In steps 8 and 13, no rank uses layer 1.
    unusual = {
        3: (usual, [2]),
        8: ([0, 2], [0, 2]),
        13: ([0], [2, 2, 0]),
        18: ([0, 1, 2, 1], usual),
    }

    class Strays(Language):
        def training_step(self, batch, batch_idx):
            routes = unusual.get(batch_idx, (usual, usual))
            halves = batch.split(1) if len(batch) == 2 else [batch]
            own = routes if len(batch) == 2 else [routes[self.device_mesh.get_local_rank(0)]]
            return sum(self.loss(x, route=r) for x, r in zip(halves, own, strict=True)) / len(
                halves
            )

    def scenario(run):
        models = [Strays(adamw, layers=3), Strays(adamw, layers=3)]
        for windows, model in enumerate(models, start=1):
            trainer = run.trainer(accumulate_grad_batches=windows)
            trainer.fit(model, run.loader(tokens(40), global_batch=2))
        return weights_of(models[0]), weights_of(models[1])

    assert_matches_reference(layout, scenario)
