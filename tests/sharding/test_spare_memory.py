"""By default, training keeps weights gathered in the memory that it leaves free."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness import (
    CollectiveLog,
    assert_identical,
    assert_matches_reference,
    collectives,
    count,
    launch,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import VOCABULARY, Language, sgd, tokens

LENGTHS = [8, 8, 8, 6, 40, 40, 8, 64, 64]


def fit(run, lengths, **strategy):
    """Returns the weights, and the gathers of each step."""
    torch.manual_seed(0)
    model, log = Language(layers=4), CollectiveLog()
    batches = [torch.randint(VOCABULARY, (2, 6, length))[run.dp_rank] for length in lengths]
    trainer = run.trainer(strategy, callbacks=[log], use_distributed_sampler=False)
    trainer.fit(model, DataLoader(batches, None))
    return weights_of(model), [count(calls, "all_gather") for calls in log.training]


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2"])
def test_a_batch_that_is_larger_than_all_before_it_gets_no_budget(layout):
    def scenario(run):
        # Only one data-parallel rank has the longest batches.
        lengths = [min(length, 40 + 24 * run.dp_rank) for length in LENGTHS]
        return [fit(run, lengths, resident_bytes=budget) for budget in ("auto", 0, "1GB")]

    for (weights, gathers), (expected, most), (_, least) in launch(layout, scenario):
        assert_identical(weights, expected)
        keeps = [False, False, True, True, False, True, True, False, True]
        assert [own < full for own, full in zip(gathers, most, strict=True)] == keeps
        assert gathers[-1] == least[-1]


@pytest.mark.simulated
def test_a_run_that_just_fits_with_no_budget_fits_by_default():
    def peak(run):
        fit(run, LENGTHS, resident_bytes=0)
        return torch.sim.max_memory_allocated()

    def limited(run):
        from tests.simulated.device import set_memory_limit

        set_memory_limit(limit)
        return fit(run, LENGTHS)[1]

    limit = max(launch("2x1", peak))
    for gathers in launch("2x1", limited):
        assert gathers[3] < gathers[-1]  # Short batches had room, and the longest has none.


def train_and_generate(run, **strategy):
    """Returns the weights, and the gathers of each step and of each generated token."""
    torch.manual_seed(0)
    fabric, net, gathers = launched(run, strategy), Language(layers=4).net, []
    model, optimizer = fabric.setup(net, sgd(net))

    @contextlib.contextmanager
    def counted():
        with collectives(fabric.strategy.device_mesh) as calls:
            yield
        gathers.append(count(calls, "all_gather"))

    def rows(length):
        return torch.randint(VOCABULARY, (2, 6, length))[run.dp_rank]

    for lengths in [[8], [8], [8], [8 + 8 * run.dp_rank], [8], [8, 8], [8, 8]]:
        with counted():
            fabric.backward(sum(model(rows(length)).square().mean() for length in lengths))
        optimizer.step()
        optimizer.zero_grad()
    for length in [16, 17, 18, 40]:
        with counted(), torch.no_grad():
            model(rows(length))
    return weights_of(net), gathers


@pytest.mark.both_engines
def test_under_fabric_the_calls_before_a_backward_pass_count_together():
    def scenario(run):
        return [train_and_generate(run, resident_bytes=budget) for budget in ("auto", 0)]

    for (weights, gathers), (expected, most) in launch("2x2", scenario):
        assert_identical(weights, expected)
        keeps = [False, False, True, False, True, False, True, False, True, True, False]
        assert [own < full for own, full in zip(gathers, most, strict=True)] == keeps


@pytest.mark.both_engines
def test_frozen_weights_stay_gathered_until_they_change():
    class Tuning(Language):
        def on_train_batch_start(self, batch, index):
            frozen = self.net.layers[1].mlp.up_proj.weight
            if index == 4:
                frozen.data.mul_(2)
            if index == 6:
                frozen.requires_grad_()
            if index > 6:
                other = self.net.layers[0].mlp.up_proj.weight
                getattr(other, "_local_tensor", other).data.mul_(2)

    def scenario(run):
        model, log = Tuning(layers=4), CollectiveLog()
        model.net.layers[:3].requires_grad_(False)
        record = run.fit(model, tokens(108), callbacks=[log] if run.layout else [])
        gathers = [count(calls, "all_gather") for calls in log.training]
        assert not run.layout or gathers[3] == gathers[4] - 3 == gathers[5], gathers
        return record

    assert_matches_reference("2x2", scenario)
