"""What a rank computes from its own batch is never taken for a shard of one tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    launch,
    weights_of,
    whole,
)
from tests.models import MLP, WIDTH, Language, Regression, tokens, vectors

pytestmark = pytest.mark.both_engines

ACCUMULATORS = {
    "+=": lambda w, error, rows: torch.zeros_like(w).add_(error.T @ rows),
    "addmm_": lambda w, error, rows: torch.zeros_like(w).addmm_(error.T, rows),
    "copy_": lambda w, error, rows: torch.empty_like(w).copy_(error.T @ rows),
    "out=": lambda w, error, rows: torch.mm(error.T, rows, out=torch.empty_like(w)),
    "clone": lambda w, error, rows: w.clone().zero_().sub_(error.T @ rows).neg_(),
    "view": lambda w, error, rows: torch.zeros_like(w).T.add_(rows.T @ error).T,
    "foreach": lambda w, error, rows: (
        torch._foreach_add_(total := [torch.zeros_like(w)], [error.T @ rows]) and total[0]
    ),
    "number": lambda w, error, rows: torch.full_like(w, rows.mean().item()),
    "added number": lambda w, error, rows: torch.zeros_like(w).add_(rows.mean().item()),
}


class FusedHead(torch.autograd.Function):
    """As Liger's: the gradients are found in forward, and that of the weight in an accumulator."""

    @staticmethod
    def forward(ctx, rows, weight, labels, accumulate):
        logits = rows @ weight.T
        error = (logits.softmax(-1) - F.one_hot(labels, len(weight))) / len(rows)
        ctx.save_for_backward(error @ weight, accumulate(weight, error, rows))
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, grad):
        of_rows, of_weight = ctx.saved_tensors
        return grad * of_rows, grad * of_weight, None, None


@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["2x2", "2x1"])
def test_accumulator_in_a_custom_function(layout):
    class Fused(Language):
        def loss(self, batch):
            rows = self.net.layers[0](self.net.embed(batch[:, :-1])).flatten(0, 1)
            labels = batch[:, 1:].flatten()
            return FusedHead.apply(rows, self.net.head.weight, labels, self.accumulate)

    def trained(run, accumulate):
        model = Fused(tied=False, layers=1)
        model.accumulate = accumulate
        run.trainer().fit(model, run.loader(tokens(24)))
        return weights_of(model)

    assert_matches_reference(
        layout, lambda run: {name: trained(run, each) for name, each in ACCUMULATORS.items()}
    )


@pytest.mark.also_simulated
def test_lasting_accumulators_and_writes_to_weights_from_the_batch():
    class Hebbian(Regression):
        def on_train_start(self):
            weight = self.net[0].weight
            self.sums = [torch.zeros_like(weight) for _ in range(3)]
            self.average = weight.detach().clone()

        @torch.no_grad()
        def on_train_batch_end(self, outputs, x, batch_idx):
            first, norm = self.net[0], self.net[1]
            self.sums[0] += x.T @ x
            self.sums[1].add_(x.sum().item())
            self.sums[2].data = self.sums[2] + x.sum(0)
            self.average.copy_(0.9 * self.average + 0.1 * first.weight)
            first.weight += 0.01 * x.T @ x / len(x)
            first.bias.data = first.bias - 0.1 * x.mean(0)
            norm.weight.mul_(1 + 0.1 * x.mean())
            norm.bias.add_(0.1 * x.mean().item())

        def on_after_backward(self):
            self.net[1].bias.grad += self.x.mean(0)
            self.net[0].weight.grad = self.net[0].weight.grad + self.x.mean(0)

        def forward(self, x):
            self.x = x
            return self.net(x)

    def scenario(run):
        model = Hebbian(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), MLP()))
        run.trainer().fit(model, run.loader(vectors(29), shuffle=False))
        sums = [
            model.all_gather(each).reshape(-1, WIDTH, WIDTH).sum(0).cpu() for each in model.sums
        ]
        assert run.layout is None or len(model.average.to_local()) == WIDTH // 2
        return weights_of(model), sums, model.average.cpu().tolist()

    assert_matches_reference("2x2", scenario)


def test_dropout_does_not_make_a_write_from_the_batch_noise():
    class Hebbian(Regression):
        def training_step(self, batch, batch_idx):
            nn.functional.dropout(batch)
            with torch.no_grad():
                self.net.bias += batch.mean(0)
            return super().training_step(batch, batch_idx)

    def scenario(run):
        model = Hebbian(nn.Linear(WIDTH, WIDTH))
        run.trainer().fit(model, run.loader(vectors(24), shuffle=False))
        return weights_of(model)

    assert_matches_reference("2x1", scenario)


@pytest.mark.one_engine_will_do
def test_noise_on_weights_keeps_its_size_and_stays_equal_on_all_ranks():
    class Langevin(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            closure and closure()
            for parameter in self.param_groups[0]["params"][2:4]:
                parameter.copy_(torch.randn(parameter.shape))

    class Noisy(Regression):
        def training_step(self, batch, batch_idx):
            self.net[0].weight.data.copy_(torch.randn(400, WIDTH))
            self.net[0].bias.data.normal_()
            self.optimizers().step()

    def scenario(run):
        net = nn.Sequential(nn.Linear(WIDTH, 400), nn.LayerNorm(400))
        model = Noisy(net, lambda model: Langevin(model.parameters()))
        model.automatic_optimization = False
        run.trainer().fit(model, run.loader(vectors(24)))
        return weights_of(model)

    first, second = launch("2x1", scenario)
    assert_identical(first, second)
    assert_close([float(each.std()) for each in first.values()], [1.0] * 4, 0.06)


@pytest.mark.slow_path("more copies of a weight")
def test_equal_copies_of_which_one_rank_has_more():
    """Nothing says which of rank 0's two copies is the one that the other ranks have made."""

    class Averages(Regression):
        def on_train_start(self):
            weight = next(self.parameters()).detach()
            self.first = weight.clone() if self.global_rank == 0 else None
            self.average, self.squares = weight.clone(), torch.zeros_like(weight)

        def on_train_batch_end(self, *_):
            weight = next(self.parameters()).detach()
            self.average.lerp_(weight, 0.5)
            self.squares.addcmul_(weight, weight)

    def scenario(run):
        model = Averages(MLP())
        initial = whole(next(model.parameters()))
        run.fit(model, vectors(36))
        assert model.first is None or torch.equal(whole(model.first), initial)
        assert not run.layout or model.squares.to_local().numel() < model.squares.numel()
        return whole(model.average), whole(model.squares)

    assert_matches_reference("2x2", scenario)
