"""Each Muon gives one device's result. In float64, its bf16 inputs are the same bits."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import (
    assert_close,
    assert_identical,
    assert_refused,
    launch,
    reference,
)
from tests.models import WIDTH, Language, tokens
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
    matrices = muons.split_by_kind(model)[0]
    other = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.8}
    return torch.optim.Muon([{"params": matrices[:4]}, {"params": matrices[4:], **other}], lr=0.01)


def train(run, optimizer, kind=Language, **options):
    model, options = kind(optimizer), {"precision": "64-true", "gradient_clip_val": 0.5} | options
    return run.fit(model, tokens(36), **options)["weights"], getattr(model, "products", None)


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "3x1", "1x2"])
def test_each_matrix_is_orthogonalized_once(layout):
    def scenario(run):
        strategy = {"tp_plan": {"net.layers.0": "replicate"}}
        return train(run, torchs, Counting, gradient_clip_val=None, strategy=strategy)

    found, counts = zip(*launch(layout, scenario), strict=True)
    weights, products = reference(scenario)
    assert_close(found[0], weights, 1e-9)
    assert_identical(found[-1], found[0])
    assert sum(counts) == products > 0
    assert max(counts) < 1.5 * products / len(counts)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("layout", ["2x1", "1x2"])
def test_other_muons_get_one_devices_values(layout):
    optimizers = [muons.MuonWithAdamW, muons.Both, muons.Compiled, muons.WithNoCast]
    optimizers += [muons.ReadsTheWeight, muons.KeepsTheUpdate, muons.LooksAtTheUpdate]

    def scenario(run):
        return [train(run, optimizer)[0] for optimizer in optimizers]

    assert_close(launch(layout, scenario)[0], reference(scenario), 1e-9)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_resumes_on_another_layout_with_offloaded_state_in_several_batches(monkeypatch):
    monkeypatch.setattr("lightning_sharded.optim.muon.BYTES_PER_RANK", 1000)

    def first(run):
        train(run, torchs, max_steps=1, strategy={"replicate_size": 2})
        run.last_trainer.save_checkpoint("muon.ckpt")

    def second(run):
        options = {"ckpt_path": "muon.ckpt", "strategy": {"cpu_offload": True}}
        return train(run, torchs, **options)[0]

    launch("2x2", first)
    expected = reference(lambda run: train(run, torchs)[0])
    assert_close(launch("2x1", second)[0], expected, 1e-9)


class AwareOfDTensors(muons.MuonWithAdamW):
    """As written for FSDP2, with the cast first so that the gather is half as large."""

    def muon(self, p, state, lr):
        direction = self.direction(p, state)
        if isinstance(direction, DTensor):
            update = muons.orthogonalized(direction.bfloat16().full_tensor())
            update = distribute_tensor(update.contiguous(), p.device_mesh, p.placements)
        else:
            update = muons.orthogonalized(direction)
        p.add_(update, alpha=-lr)


def test_muon_that_is_written_for_dtensors():
    def scenario(run):
        return train(run, AwareOfDTensors)[0]

    assert_close(launch("2x1", scenario)[0], reference(scenario), 1e-9)


class GathersWeights(muons.MuonWithAdamW):
    """Each rank updates its own matrices, and all then gather the weights."""

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        matrices, rest = (group["params"] for group in self.param_groups)
        matrices = [p for p in matrices if p.shape == (WIDTH, WIDTH)]  # four of them
        for base in range(0, len(matrices), size):
            p = matrices[base + rank]
            update = muons.orthogonalized(self.direction(p, self.state[p]))
            p.add_(update.reshape(p.shape), alpha=-0.01)
            if size > 1:
                dist.all_gather(matrices[base : base + size], p)
        for p in rest:
            self.adamw(p, self.state[p], 0.01)
        return loss


class SendsWeights(torch.optim.SGD):
    """No Muon: each rank updates every other weight, and sends it to the others."""

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        weights = self.param_groups[0]["params"]
        for weight in weights[dist.get_rank() :: 2]:
            weight.sub_(weight.grad)
        for number, weight in enumerate(weights):
            dist.broadcast(weight, number % 2)


@pytest.mark.parametrize(
    "optimizer", [muons.DividesByRank, GathersWeights, lambda m: SendsWeights(m.net.parameters())]
)
def test_optimizer_that_divides_its_work_by_rank_is_refused(optimizer):
    assert_refused("2x1", lambda run: train(run, optimizer), "version for a single device")
