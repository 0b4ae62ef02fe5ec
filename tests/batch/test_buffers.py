"""BatchNorm spans the global batch, and the buffers that `forward` changes stay equal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharded import load_full_checkpoint
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import MLP, WIDTH, Regression, sgd, vectors


def loader(run, samples):
    return DataLoader(vectors(samples) + 1, 6 // run.dp)


class Validated(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def fitted(run, net, samples=20, **options):
    model, trainer = Validated(net), run.trainer(max_epochs=2, **options)
    trainer.fit(model, loader(run, samples), loader(run, 12))
    run.last_trainer = trainer
    return weights_of(model), trainer.callback_metrics["val_loss"].cpu()


class WithActivation(nn.BatchNorm1d):
    """As timm writes it."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.2).tanh()


def normed():
    return nn.Sequential(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Unflatten(1, (2, 3, 4)), nn.BatchNorm2d(2)),
        nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(2, momentum=None), nn.Tanh(), nn.Flatten()),
        MLP(),
        nn.Sequential(nn.Unflatten(1, (4, 6)), nn.SyncBatchNorm(4), WithActivation(4)),
        nn.Sequential(nn.BatchNorm1d(4, affine=False, track_running_stats=False), nn.Flatten()),
    )


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["2x2", "3x1"])
def test_batch_norm_with_short_batches_idle_ranks_and_recomputation(layout):
    def net(run):
        torch.manual_seed(0)
        layers = normed()
        if run.layout is None:
            layers[3][1] = nn.BatchNorm1d(4)
        return layers

    def scenario(run):
        recomputed = {"strategy": {"activation_checkpointing": True}}
        return fitted(run, net(run), 19), fitted(run, net(run), 21, **recomputed)

    assert_matches_reference(layout, scenario)


def test_batch_norm_under_fabric_in_a_branch_and_with_a_gradient_penalty():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.rare = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(4)
            self.always = nn.BatchNorm1d(4)

        def forward(self, x):
            is_rare, y = x[:, 0] > 1.8, self.linear(x).unflatten(1, (4, 6))
            if is_rare.any():
                y = y.index_put((is_rare,), self.rare(y[is_rare]))
            return self.always(y).flatten(1).sin()

    def scenario(run):
        fabric, results = launched(run), []
        for net, samples in ((Branching(), 31), (normed()[:3], 18)):
            net, optimizer = fabric.setup(net, sgd(net))
            for x in fabric.setup_dataloaders(loader(run, samples)):
                y = net(x.requires_grad_())
                loss = F.mse_loss(y, x.detach())
                if samples == 18:
                    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
                    loss = loss + 0.01 * slope.square().mean()
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            results.append(weights_of(net))
        return results

    assert_matches_reference("2x1", scenario)


def test_local_batchnorm_keeps_each_ranks_statistics_and_evaluates_with_the_first():
    def scenario(run, **options):
        norm = nn.BatchNorm1d(WIDTH, momentum=None)
        fitted(run, norm, 12, strategy={"local_batchnorm": True}, **options)
        return norm.running_mean

    first, second = launch("2x1", scenario)
    assert_identical(first, second)
    assert_close(first, (vectors(12)[::2] + 1).mean(0))
    assert_refused("2x1", lambda run: scenario(run, sync_batchnorm=True), "local_batchnorm=True")


class Tracking(nn.Module):
    """Its output depends on what it has stored."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        for name in ("center", "through_data", "assigned", "peak"):
            self.register_buffer(name, torch.zeros(WIDTH))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        output = self.linear(x - self.center - self.through_data - self.assigned) / (1 + self.peak)
        if self.training:
            x = x.detach()
            self.center.lerp_(x.mean(0), 0.1)
            self.through_data.data.mul_(0.9).add_(x.square().mean(0), alpha=0.1)
            self.assigned = 0.5 * self.assigned + 0.1 * output.detach().mean(0)
            self.peak = torch.maximum(self.peak, x.amax(0))
            self.steps += 1
        return output


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "3x1"])
def test_averages_a_maximum_and_a_count_of_steps(layout):
    def scenario(run):
        nets = [nn.Sequential(Tracking(), MLP(), Tracking()) for _ in range(2)]
        return [fitted(run, net, samples) for net, samples in zip(nets, (19, 21), strict=True)]

    assert_matches_reference(layout, scenario)


def test_queue_keeps_real_rows_and_a_checkpoint_scores_what_validation_reported():
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.register_buffer("rows", torch.zeros(6, WIDTH))
            self.register_buffer("shifted", torch.zeros(6, WIDTH))
            self.register_buffer("own", torch.zeros(WIDTH), persistent=False)

        def forward(self, x):
            if self.training:
                self.rows[: len(x)], self.own = x, x[0]
                self.shifted = torch.cat([x, self.shifted])[:6]
            return super().forward(x + self.rows.mean(0) + self.shifted.mean(0))

    def scenario(run):
        queue = Queue()
        weights, score = fitted(run, queue, 12)
        run.last_trainer.save_checkpoint("queue.ckpt")
        return weights, score, queue.own

    def scored(run):
        model = Validated(Queue())
        model.load_state_dict(load_full_checkpoint("queue.ckpt")["state_dict"])
        return run.trainer().validate(model, loader(run, 12), verbose=False)[0]["val_loss"]

    (weights, score, own), (others, _, others_own) = launch("2x1", scenario)
    data = vectors(12) + 1
    assert_identical(others, weights)
    assert_identical(weights["net.rows"][:3], data[6::2])
    assert_identical(weights["net.shifted"], torch.cat([data[6::2], data[:6:2]]))
    assert_identical((own, others_own), (data[6], data[7]))
    assert_close(reference(scored), float(score))


def test_memory_of_each_sample_keeps_all_ranks_rows():
    class Remembering(Regression):
        def __init__(self):
            super().__init__(MLP())
            self.register_buffer("memory", torch.zeros(19, WIDTH))

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            loss = F.mse_loss(output, batch[0] + self.memory[batch[1]])
            self.memory[batch[1]] = 0.5 * self.memory[batch[1]] + output.detach()
            return loss

    def scenario(run):
        model, data = Remembering(), list(zip(vectors(19), range(19), strict=True))
        run.trainer(max_epochs=2).fit(model, DataLoader(data, 6 // run.dp))
        return weights_of(model)

    assert_matches_reference("3x1", scenario)


@pytest.mark.both_engines
def test_what_a_layer_draws_or_takes_from_its_batch_is_equal_on_all_ranks():
    class Started(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.has_started = nn.Parameter(torch.zeros(WIDTH)), False
            self.register_buffer("projection", torch.zeros(4000))

        def forward(self, x):
            if self.training and not self.has_started:
                self.has_started = True
                self.shift.data.copy_(-x.mean(0))
            if self.training:
                self.projection.copy_(torch.randn(4000))
            return x + self.shift

    first, second = launch("2x1", lambda run: fitted(run, nn.Sequential(Started(), MLP()), 18)[0])
    assert_identical(first, second)
    assert_close(float(first["net.0.projection"].std()), 1.0, 0.05)


def test_batch_norm_that_some_samples_pass_more_often():
    class Repeating(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(4)

        def forward(self, x):
            y = self.norm(self.linear(x).unflatten(1, (4, 6)))
            for limit in (1.5, 2.0):
                if (is_rare := x[:, 0] > limit).any():
                    y = y.index_put((is_rare,), self.norm(y[is_rare].sin()))
            return y.flatten(1)

    assert_matches_reference("2x1", lambda run: fitted(run, Repeating(), 36))
