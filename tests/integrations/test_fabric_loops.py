"""What people write around Fabric's methods."""

import gc

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric, SumMetric

from tests.families import tiny
from tests.harness import (
    assert_matches_reference,
    assert_refused,
    launch,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import batches, launched, train
from tests.models import MLP, VOCABULARY, WIDTH, Net, cross_entropy, sgd, tokens, vectors
from tests.runtime.test_options import compiles
from tests.runtime.test_own_code import Backend


class Steps(LightningModule):
    """As in Lightning's "build your own trainer": the loop calls training_step, not forward."""

    def __init__(self, **options):
        super().__init__()
        self.net = Net(**options)

    def training_step(self, batch):
        return cross_entropy(self.net(batch[:, :-1]), batch)


def test_training_step_keeps_the_peers_dropout_alike():
    def scenario(run):
        fabric, model = launched(run), Steps(dropout=0.3)
        model, optimizer = fabric.setup(model, sgd(model))
        torch.manual_seed(5 + fabric.global_rank)  # as nanoGPT and lit-llama do
        for batch in tokens(24).split(12):
            fabric.backward(model.training_step(batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    assert_matches_reference("1x2", scenario)


def test_training_step_refuses_peers_with_different_batches():
    def scenario(run):
        fabric = launched(run)
        model = fabric.setup(Steps())
        fabric.backward(model.training_step(tokens(6, seed=fabric.global_rank)))

    assert_refused("1x2", scenario, "different batches")


@pytest.mark.both_engines
def test_gradient_penalty():
    def scenario(run):
        fabric, critic = launched(run), MLP()
        critic, optimizer = fabric.setup(critic, sgd(critic))
        for batch in batches(fabric, run, vectors(24)):
            batch.requires_grad_()
            scores = critic(batch)
            (slope,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)
            fabric.backward(scores.mean() + (slope.norm(dim=1) - 1).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(critic)

    assert_matches_reference("2x1", scenario)


@pytest.mark.slow_path("sharded already")
def test_two_models_that_share_a_weight():
    def scenario(run):
        fabric = launched(run)
        encoder = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH))
        decoder = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
        decoder[1].weight = encoder[0].weight
        encoder, decoder = fabric.setup(encoder), fabric.setup(decoder)
        parameters = dict.fromkeys([*encoder.parameters(), *decoder.parameters()])
        optimizer = fabric.setup_optimizers(torch.optim.SGD(list(parameters), 0.1))
        train(fabric, run, lambda ids: decoder(encoder(ids)), optimizer, tokens(24))
        return weights_of(encoder), weights_of(decoder)

    assert_matches_reference("2x1", scenario)


@compiles
def test_compile_with_fullgraph():
    def scenario(run):
        fabric, model = launched(run), Net()
        optimizer = sgd(model)
        model = torch.compile(model, backend="aot_eager", fullgraph=True) if run.layout else model
        model, optimizer = fabric.setup(model, optimizer)
        train(fabric, run, model, optimizer, tokens(36))
        return list(weights_of(model).values())

    assert_matches_reference("2x1", scenario)


@compiles
def test_compile_after_setup_is_warned_of():
    def scenario(run):
        fabric, model, backend = launched(run), Net(), Backend()
        model, optimizer = fabric.setup(model, sgd(model))
        compiled = torch.compile(model, backend=backend)
        said = warnings_of(lambda: train(fabric, run, compiled, optimizer, tokens(36)))
        return any("eager" in message for message in said)

    assert launch("2x1", scenario)[0]


def test_metric_that_is_no_part_of_the_model():
    """As in Fabric's own image classifier: `metric = Accuracy(...).to(fabric.device)`."""

    def scenario(run):
        fabric = launched(run)
        model, seen = fabric.setup(Net()), SumMetric()
        gc.freeze()  # Scripts do that for speed, and it hides the metric from a search.
        with torch.no_grad():
            for batch in batches(fabric, run, tokens(24)):
                seen.update(len(model(batch)))
        return seen.compute().item()

    assert launch("1x2", scenario) == [24, 24]


def test_metric_after_uneven_evaluation_does_not_hang():
    def scenario(run):
        fabric = launched(run)
        model, mean = fabric.setup(Net()), MeanMetric()
        with torch.no_grad():
            for batch in tokens(18).split(6)[run.dp_rank :: run.dp]:  # an unpadded split
                mean.update(cross_entropy(model(batch[:, :-1]), batch))
        return mean.compute()

    assert_matches_reference("2x1", scenario)


def test_generate_between_forward_and_backward():
    def scenario(run):
        fabric = launched(run)
        model, batch = fabric.setup(tiny("llama").net), tokens(4)
        loss = model(batch, labels=batch).loss
        sample = model.generate(batch[:1, :3], max_new_tokens=4, min_new_tokens=4, do_sample=False)
        fabric.backward(loss)
        return sample

    assert_matches_reference("1x2", scenario)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(100))


def test_users_own_stateful_loader_follows_the_loop():
    """Fabric's wrapper has no state_dict(), so people keep the original. DDP iterates that one."""

    def scenario(run):
        fabric, own = launched(run), StatefulDataLoader(Stream(), 2)
        iterator = iter(fabric.setup_dataloaders(own))
        next(iterator), next(iterator)
        fabric.save(path := f"{run.layout}.ckpt", {"loader": own})
        fabric.load(path, {"loader": (new := StatefulDataLoader(Stream(), 2))})
        return next(iter(fabric.setup_dataloaders(new)))

    assert_matches_reference("1x2", scenario)


def test_save_with_a_step_counter_that_is_a_tensor():
    def scenario(run):
        fabric = launched(run)
        state = {"model": fabric.setup(MLP()), "global_step": torch.tensor(7)}
        fabric.save(path := f"{run.layout}.ckpt", state)
        return fabric.load(path)["global_step"]

    assert_matches_reference("2x1", scenario)


@pytest.mark.both_engines
def test_direct_call_of_backward():
    def scenario(run):
        fabric, model = launched(run), Net()
        model, optimizer = fabric.setup(model, sgd(model))
        for step, batch in enumerate(batches(fabric, run, tokens())):
            cross_entropy(model(batch[:, :-1]), batch).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            return weights_of(model), model(tokens(2).to(run.device)).cpu()

    assert_matches_reference("2x2", scenario)
