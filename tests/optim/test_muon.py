"""Muon's matrices are dealt among the ranks. In float64, its bf16 inputs are one device's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import (
    assert_close,
    assert_identical,
    assert_refused,
    launch,
    reference,
    warnings_of,
)
from tests.models import Language, tokens
from tests.optim import muons


class RealProducts(TorchDispatchMode):
    """Counts the products that this rank computes in bf16, as only Newton-Schulz does here."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and type(args[0]) is torch.Tensor:
            self.count += args[0].dtype == torch.bfloat16 and not args[0].is_meta
        return func(*args, **(kwargs or {}))


class Counting(Language):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        with RealProducts() as products:
            optimizer.step()
        self.products = products.count


def torchs(model):
    return torch.optim.Muon(muons.split_by_kind(model)[0], lr=0.01)


def train(run, optimizer, kind=Language, **options):
    model, records = kind(optimizer), []
    options = {"precision": "64-true", "gradient_clip_val": 0.5} | options
    messages = warnings_of(lambda: records.append(run.fit(model, tokens(36), **options)))
    is_dealt = not any("each rank computes them all" in message for message in messages)
    return records[0]["weights"], getattr(model, "products", None), is_dealt


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "3x1", "1x2"])
def test_each_matrix_is_orthogonalized_once(layout):
    def scenario(run):
        options = {
            "gradient_clip_val": None,
            "strategy": {"tp_plan": {"net.layers.0": "replicate"}},
        }
        optimizers = torchs, muons.MuonWithAdamW, muons.Both
        return [train(run, optimizer, Counting, **options) for optimizer in optimizers]

    by_rank = launch(layout, scenario)
    for number, (weights, products, _) in enumerate(reference(scenario)):
        found, counts, are_dealt = zip(*(results[number] for results in by_rank), strict=True)
        assert_close(found[0], weights, 1e-9)
        assert_identical(found[-1], found[0])
        assert sum(counts) == products > 0
        assert max(counts) < 1.5 * products / len(counts)
        assert all(are_dealt)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("layout", ["2x1", "1x2"])
def test_code_around_the_products_gets_one_devices_values(layout):
    dealt = [muons.Compiled, muons.WithNoCast, muons.ReadsTheWeight]
    not_dealt = [muons.KeepsTheUpdate, muons.LooksAtTheUpdate]

    def scenario(run):
        return [train(run, optimizer) for optimizer in (*dealt, *not_dealt)]

    found, expected = launch(layout, scenario)[0], reference(scenario)
    assert_close([each[0] for each in found], [each[0] for each in expected], 1e-9)
    assert [each[2] for each in found] == [True] * len(dealt) + [False] * len(not_dealt)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_resumes_on_another_layout_with_offloaded_state_in_several_batches(monkeypatch):
    monkeypatch.setattr("lightning_sharded.optim.dealing.dealer.BYTES_PER_RANK", 1000)

    def first(run):
        train(run, muons.MuonWithAdamW, max_steps=1, strategy={"replicate_size": 2})
        run.last_trainer.save_checkpoint("muon.ckpt")

    def second(run):
        options = {"ckpt_path": "muon.ckpt", "strategy": {"cpu_offload": True}}
        return train(run, muons.MuonWithAdamW, **options)[0]

    launch("2x2", first)
    expected = reference(lambda run: train(run, muons.MuonWithAdamW)[0])
    assert_close(launch("2x1", second)[0], expected, 1e-9)


def test_optimizer_that_divides_its_work_by_rank_is_refused():
    assert_refused(
        "2x1", lambda run: train(run, muons.DividesByRank), "version for a single device"
    )
