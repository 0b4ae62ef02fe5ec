"""With `loss_weight`, an update is that of one device on its whole window as one batch."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy
from tests.harness import (
    assert_close,
    assert_identical,
    assert_refused,
    launch,
    reference,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import Language, Net, sgd, tokens

ROWS, WINDOW = 4, 2  # of a global batch, and batches


def ragged(empty=()):
    """Seven global batches, so the last window is short. Labels count from 0 to all."""
    ids = tokens(7 * ROWS)
    prompts = torch.randint(ids.size(1), (len(ids), 1), generator=torch.Generator().manual_seed(2))
    labels = ids.masked_fill(torch.arange(ids.size(1)) < prompts, -100)
    labels[list(empty)] = -100
    return [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]


# One rank's first batch, a window's first batch, and a whole window.
WITH_GAPS = (0, 2, *range(8, 12), *range(16, 24))


def loader(run, data):
    """One device takes a window as one batch."""
    if run.layout is None:
        return DataLoader(data, ROWS * WINDOW)
    sampler = torch.utils.data.DistributedSampler(data, run.dp, run.dp_rank, shuffle=False)
    return DataLoader(data, ROWS // run.dp, sampler=sampler)


def mean_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def masked_loss(logits, labels):
    """As people write it by hand. With no labels, its gradient is NaN."""
    labels = labels[:, 1:].flatten()
    each = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels.clamp(min=0), reduction="none")
    return 0.5 * ((each * (labels >= 0)).sum() / (labels >= 0).sum()) * 2


class Causal(Language):
    def __init__(self, loss_of=mean_loss):
        super().__init__()
        self.loss_of = loss_of

    def loss(self, batch):
        return self.loss_of(self(batch["input_ids"]), batch["labels"])


def trained(run, model, data, loss_weight="causal_lm", window=WINDOW, **options):
    options["accumulate_grad_batches"] = window if run.layout else 1
    strategy = {"loss_weight": loss_weight} | options.pop("strategy", {})
    run.trainer(strategy=strategy, **options).fit(model, loader(run, data))
    return weights_of(model)


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "1x1", "2x1"])
def test_ragged_batches_an_empty_rank_and_an_empty_and_a_short_window(layout):
    def scenario(run):
        by_hand = masked_loss if run.layout else mean_loss
        offloaded = {"cpu_offload": True}
        return (
            trained(run, Causal(), ragged(WITH_GAPS), gradient_clip_val=0.7),
            trained(run, Causal(by_hand), ragged(WITH_GAPS), strategy=offloaded),
        )

    first, *others = launch(layout, scenario)
    assert_close(first, reference(scenario), 2e-6)
    for other in others:
        assert_identical(other, first)


def count(batch):
    return int((batch["labels"][:, 1:] >= 0).sum())


def test_function_of_the_batch_with_a_loss_scaler():
    def scenario(run):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        return trained(run, Causal(), ragged((0, 2)), count, plugins=plugins), scaler.get_scale()

    assert_close(launch("2x1", scenario)[0], reference(scenario), 2e-3)


class Manual(Causal):
    def __init__(self, backward):
        super().__init__()
        self.automatic_optimization, self.run_backward = False, backward

    def training_step(self, batch, batch_idx):
        self.run_backward(self, self.loss(batch) / WINDOW)
        if batch_idx % WINDOW == WINDOW - 1:
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def in_two_halves(module, loss):
    module.manual_backward(loss / 2, retain_graph=True)
    module.manual_backward(loss / 2)


def test_manual_optimization_with_two_backward_passes_for_a_batch():
    data = ragged()[: 6 * ROWS]
    found = launch("2x1", lambda run: trained(run, Manual(in_two_halves), data, window=1))[0]
    assert_close(found, reference(lambda run: trained(run, Causal(), data)), 2e-6)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("layout", ["2x2", "1x1"])
def test_fabric(layout):
    class WithLoss(Net):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            return logits if labels is None else mean_loss(logits, labels)

    def scenario(run):
        fabric, model = launched(run, {"loss_weight": "causal_lm"}), WithLoss()
        model, optimizer = fabric.setup(model, sgd(model))
        window = WINDOW if run.layout else 1
        for step, batch in enumerate(loader(run, ragged((0, 2))[: 6 * ROWS])):
            batch = fabric.to_device(batch)
            if step % 2 and run.layout:
                loss = mean_loss(model(batch["input_ids"]), batch["labels"])
                fabric.backward(loss / window, batch=batch)
            else:
                fabric.backward(model(**batch) / window)
            if step % window == window - 1:
                fabric.clip_gradients(model, optimizer, max_norm=0.7)
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    assert_close(launch(layout, scenario)[0], reference(scenario), 2e-6)


def test_direct_backward():
    data, direct = ragged()[: 6 * ROWS], lambda _, loss: loss.backward()
    found = launch("2x1", lambda run: trained(run, Manual(direct), data, window=1))[0]
    assert_close(found, reference(lambda run: trained(run, Causal(), data)), 2e-6)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_rank_with_no_items_adds_nothing_whatever_its_loss_looks_like():
    def each_and_count(logits, labels):
        labels = labels[:, 1:]
        each = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none")
        return each, (labels >= 0).sum()

    forms = [
        lambda each, count: (each / count).sum(),
        lambda each, count: (each / count).nan_to_num().sum(),
        lambda each, count: (each.sum() / count).nan_to_num(),
        lambda each, count: each.flatten() @ (torch.ones_like(each).flatten() / count.sqrt() ** 2),
    ]

    def scenario(run):
        losses = [lambda *pair, form=form: form(*each_and_count(*pair)) for form in forms]
        data = ragged((0, 2))[: 3 * ROWS + 1]  # It ends with an idle rank.
        return [trained(run, Causal(loss), data) for loss in losses]

    assert_close(launch("2x1", scenario)[0], reference(scenario), 2e-6)


def test_what_cannot_be_weighted_is_refused():
    assert_refused("2x1", lambda run: trained(run, Language(), tokens()), 'needs "labels"')
    assert_refused("1x1", lambda run: trained(run, Causal(), ragged(), lambda _: -1), "from 0 up")
    with pytest.raises(ValueError, match="causal_lm"):
        Sharded2DStrategy(loss_weight="tokens")
