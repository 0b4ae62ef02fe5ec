"""With no option, a loss gives one device's gradient on ragged rows and a short last batch."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from tests.batch.ragged import LOSSES, Fused, Tagger, batches, masked, mean, ragged, small_net
from tests.harness import assert_close, assert_matches_reference, launch, reference, weights_of
from tests.integrations.test_fabric import launched
from tests.models import VOCABULARY, Net, sgd


def trained(run, model, data=None, **options):
    run.trainer(**options).fit(model, batches(run, data or ragged()))
    return weights_of(model)


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x1", "3x1"])
def test_each_way_to_write_a_loss(layout):
    assert_matches_reference(
        layout, lambda run: {name: trained(run, Tagger(loss)) for name, loss in LOSSES.items()}
    )


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("2x2", {"split_logits": True, "activation_checkpointing": True}),
        pytest.param("2x1c2", {}, marks=pytest.mark.slow),
    ],
)
def test_split_model_with_accumulation_and_clipping(layout, options):
    def scenario(run):
        results = []
        for name in ("cross-entropy", "divided first"):
            model = Tagger(LOSSES[name])
            model.net = Net(tied=False)
            window = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 2}
            results.append(trained(run, model, strategy=options, **window))
        return results

    assert_matches_reference(layout, scenario)


def test_one_sample_for_each_rank():
    def scenario(run):
        results, data = {}, DataLoader(ragged(7, (1,)), 2 // run.dp)
        for name in (
            "cross-entropy",
            "two heads and a z-loss",
            "each row's own mean",
            "loop over rows",
        ):
            model = Tagger(lambda z, y, name=name: LOSSES[name](z, y) / 1)
            run.trainer().fit(model, data)
            results[name] = weights_of(model)
        return results

    assert_matches_reference("2x1", scenario)


def test_penalty_on_a_weight_beside_a_sum_and_a_loop_over_listed_samples():
    class Penalized(Tagger):
        def loss(self, batch):
            weight = self.net[1].weight
            penalty = F.l1_loss(weight, torch.zeros(weight.shape), reduction="sum")
            return LOSSES["sum"](self.net(batch[0]), batch[1]) + penalty

    class Listed(Tagger):
        def loss(self, batch):
            losses = [mean(self.net(x[None]), y[None]) for x, y in zip(*batch, strict=True)]
            return sum(losses) / len(losses)

    def scenario(run):
        model = Listed()
        lists = DataLoader(
            ragged(21, ()), 6 // run.dp, collate_fn=lambda b: [*zip(*b, strict=True)]
        )
        run.trainer().fit(model, lists)
        return trained(run, Penalized(), ragged(12)), weights_of(model)

    assert_matches_reference("2x1", scenario)


@pytest.mark.extended
def test_compiled_loss():
    def scenario(run):
        scaled = torch.compile(lambda z, y: mean(z, y) / 2, backend="aot_eager", fullgraph=True)
        return trained(run, Tagger(scaled))

    assert_matches_reference("2x1", scenario)


SOME = ("cross-entropy", "two heads and a z-loss", "masked sum", "fused")


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
def test_manual_optimization_and_fabric():
    def by_fabric(run, fabric, loss_of, is_direct):
        net = small_net()
        net, optimizer = fabric.setup(net, sgd(net))
        loader = fabric.setup_dataloaders(batches(run, ragged()))
        means = []
        for x, y in (batch for _ in range(2) for batch in loader):
            loss = loss_of(net(x), y)
            (loss / 2).backward() if is_direct else fabric.backward(loss / 2)
            means.append(fabric.all_reduce(loss.detach()))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(net), means

    def scenario(run):
        ways = Tagger.manual_backward, lambda _, loss: loss.backward()
        manual = [trained(run, Tagger(LOSSES[name], way)) for name in SOME for way in ways]
        fabric = launched(run)
        return manual, [by_fabric(run, fabric, LOSSES[n], way) for n in SOME for way in (0, 1)]

    assert_matches_reference("2x1", scenario)


def test_fabric_loop_that_fetches_ahead_and_one_with_its_own_batches():
    def scenario(run):
        fabric, net = launched(run), small_net()
        net, optimizer = fabric.setup(net, sgd(net))
        ahead = iter(fabric.setup_dataloaders(batches(run, ragged())))
        batch = next(ahead)
        while batch is not None:
            loss = mean(net(batch[0]), batch[1])
            batch = next(ahead, None)
            fabric.backward(loss)
            optimizer.step()
        for x, y in DataLoader(ragged(15), 5):
            own = slice(run.dp_rank, None, run.dp)
            fabric.backward(LOSSES["unknown"](net(x[own]), y[own]) + mean(net(x[own]), y[own]))
            optimizer.step()
        return weights_of(net)

    assert_matches_reference("2x1", scenario)


def test_fabric_loops_that_train_on_a_batch_after_they_have_fetched_another():
    def ahead(loader):
        return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))

    def by_windows(loader):
        batches = iter(loader)
        while window := list(itertools.islice(batches, 2)):
            yield from window

    def from_a_cache(loader):
        return itertools.islice(itertools.cycle(loader), 8)

    def scenario(run):
        fabric, results = launched(run), []
        for order in (ahead, by_windows, from_a_cache):
            net = small_net()
            net, optimizer = fabric.setup(net, sgd(net))
            for x, y in order(fabric.setup_dataloaders(batches(run, ragged(20)))):
                logits = net(x[:, 1:])
                fabric.backward(mean(logits, y[:, 1:]), retain_graph=True)
                if order is by_windows:  # a second loss, from after the first backward pass
                    fabric.backward(mean(logits.flip(-1), y[:, 1:]) / 2)
                optimizer.step()
                optimizer.zero_grad()
            results.append(weights_of(net))
        return results

    assert_matches_reference("3x1", scenario)


def test_step_that_fetches_its_own_batch():
    class Fetching(Tagger):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    assert_matches_reference("3x1", lambda run: trained(run, Fetching(), ragged(20)))


def test_loss_that_the_user_has_weighted_is_left_alone():
    def total(model, count):
        return model.all_gather(count).sum()

    def raw_total(model, count):
        count = count.clone()
        if model.trainer.world_size > 1:
            dist.all_reduce(count)
        return count

    def by_hand(total_of, as_number):
        class Corrected(Tagger):
            def loss(self, batch):
                logits, y = self.net(batch[0]), batch[1]
                count = (y >= 0).sum()
                share = count / total_of(self, count) * self.trainer.world_size
                return mean(logits, y) * (share.item() if as_number else share)

        return Corrected()

    class Summed(Tagger):
        def loss(self, batch):
            own = masked(self.net(batch[0]), batch[1]).sum()
            return own / total(self, (batch[1] >= 0).sum()) * self.trainer.world_size

    def scenario(run):
        return [
            trained(run, by_hand(total, False), ragged(19, ())),
            trained(run, by_hand(total, True), ragged(21, ())),
            trained(run, by_hand(raw_total, False), ragged(21, ())),
            trained(run, Summed()),
        ]

    assert_matches_reference("2x1", scenario)


def test_false_weights_all_ranks_alike():
    def by_halves(logits, y):
        return (mean(logits[::2], y[::2]) + mean(logits[1::2], y[1::2])) / 2

    data = ragged(18, ())
    found = launch("2x1", lambda run: trained(run, Tagger(), data, strategy={"loss_weight": False}))
    assert_close(found[0], reference(lambda run: trained(run, Tagger(by_halves), data)))


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "2x1"])
def test_hugging_face_loss_also_from_a_fused_kernel(layout):
    class Opaque(Fused):
        @staticmethod
        def forward(ctx, logits, y):
            return torch.tensor(Fused.forward(ctx, logits, y).tolist())

    def fused(logits, labels, **_):
        return Opaque.apply(logits[:, :-1], labels[:, 1:])

    class Causal(Tagger):
        def __init__(self, loss_function):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
            self.net = LlamaForCausalLM(
                LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
            )
            if loss_function is not None:
                self.net.loss_function = loss_function

        def loss(self, batch):
            return self.net(input_ids=batch[0], labels=batch[1]).loss

    assert_matches_reference(layout, lambda run: [trained(run, Causal(f)) for f in (None, fused)])


def test_loss_inside_a_layer_a_learned_scale_a_line_search_and_a_loss_scaler():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale = (
                nn.Linear(VOCABULARY, VOCABULARY),
                nn.Parameter(torch.ones(())),
            )

        def forward(self, features, y):
            return mean(self.linear(features), y) * (-self.scale).exp() + self.scale

    class WithHeads(Tagger):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList([Head(), Head()])

        def loss(self, batch):
            features = self.net(batch[0])
            return self.heads[0](features, batch[1]) + self.heads[1](features, batch[1].flip(1))

    class Searching(Tagger):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.3, 2, line_search_fn="strong_wolfe")

    def scenario(run):
        in_double = {"precision": "64-true"}
        return trained(run, WithHeads(), max_epochs=2), trained(run, Searching(), **in_double)

    def scaled(run):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        return trained(run, Tagger(LOSSES["masked sum"]), plugins=[plugin])

    assert_matches_reference("2x1", scenario)
    assert_matches_reference("2x1", scaled, 2e-3)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
def test_negatives_from_all_ranks_with_unequal_batches():
    class Contrastive(Tagger):
        def loss(self, batch):
            a, b = (self.net(x).mean(1) for x in (batch[0], batch[0].flip(1) // 2))
            a, b = (self.all_gather(x, sync_grads=True).reshape(-1, VOCABULARY) for x in (a, b))
            return F.cross_entropy(a @ b.T, torch.arange(len(a))) + a.square().mean()

    assert_matches_reference(
        "3x1", lambda run: [trained(run, Contrastive(), ragged(n), max_epochs=2) for n in (14, 16)]
    )
