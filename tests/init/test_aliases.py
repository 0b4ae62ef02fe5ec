"""Tensors that share memory at start-up keep sharing it, as on one device."""

import pytest
import torch
from lightning.pytorch import Trainer
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy, load_safetensors
from tests.harness import (
    assert_close,
    assert_matches_reference,
    assert_refused,
    in_tiers,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import batches, launched
from tests.integrations.test_launchers import in_a_parent
from tests.models import WIDTH, Language, Net, Regression, adamw, sgd, tokens, vectors
from tests.saving import QUIET

WIDE = 128  # Weights of this width are deferred.


def aliased_net():
    net = Net(tied=False)
    first, second = net.layers
    net.head.weight.data = net.embed.weight.data
    first.mlp.down_proj.weight.data = first.mlp.up_proj.weight.data.T
    second.attn.k_proj.weight = nn.Parameter(second.attn.q_proj.weight[6:18])
    second.mlp_norm.weight = nn.Parameter(second.attn_norm.weight)
    net.positions = second.mlp.gate_proj.weight.detach()
    return net


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "2x1", "1x2c2", "1x1"])
@pytest.mark.slow_path("since they share memory")
def test_ties_of_each_kind_train_and_resume(layout):
    """On another device than the CPU, the move unties them, as it does with one device."""

    def scenario(run):
        torch.manual_seed(run.rank)
        options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        first = run.fit(Language(adamw, aliased_net()), tokens(), **options)
        if run.device.type != "cpu":  # One device would load before the move, into tied weights.
            return [first]
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        model = Language(adamw, aliased_net())
        return first, run.fit(model, tokens(), ckpt_path=path, max_epochs=2, **options)

    weights = assert_matches_reference(layout, scenario)[-1]["weights"]
    is_tied = torch.equal(weights["net.head.weight"], weights["net.embed.weight"])
    assert is_tied == reference(lambda run: run.device.type == "cpu")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)
        self.stack = nn.Sequential(*(nn.Linear(WIDE, WIDE) for _ in range(10)))
        self.register_buffer("shift", torch.zeros(WIDE))

    def forward(self, x):
        x = self.first(x)
        for layer in self.stack:
            x = x + layer(x).tanh()
        return self.last(x + self.shift)


def tie(net):
    stack = net.stack
    stack[1].weight.data = stack[0].weight.data.T
    stack[3].weight = nn.Parameter(stack[2].weight)
    nn.init.uniform_(stack[3].weight, -0.1, 0.1)
    both = torch.empty(WIDE, WIDE, device=net.shift.device)
    stack[4].weight = nn.Parameter(both)
    nn.init.constant_(stack[4].weight, 0.01)
    stack[5].weight = nn.Parameter(both)
    net.last.weight.data = stack[6].weight.data[:WIDTH]
    net.shift = stack[7].weight.detach()[3]
    return net


def with_own_values(net):
    """Another device has another generator."""
    seeds = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=seeds, device="cpu") / 30)


class BuiltLate(Regression):
    def configure_model(self):
        self.net = tie(Wide())
        if self.trainer.strategy.root_device.type != "cpu":
            with_own_values(self.net)


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.slow_path("since they share memory")
def test_ties_among_deferred_weights():
    found = assert_matches_reference("2x1", lambda run: run.fit(BuiltLate(None), vectors(24)))
    assert torch.equal(*(found["weights"][f"net.stack.{i}.weight"] for i in (4, 5)))


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("where", in_tiers(["after init_module", "inside it"], quick=1))
@pytest.mark.slow_path("since they share memory")
def test_ties_under_fabric(where):
    def scenario(run):
        fabric = launched(run)
        with fabric.init_module():
            net = tie(Wide()) if where == "inside it" else Wide()
        if where != "inside it":
            tie(net)
        model, optimizer = fabric.setup(net, sgd(net))
        for batch in batches(fabric, run, vectors(24)):
            fabric.backward((model(batch) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    assert_matches_reference("2x1", scenario)


def test_views_that_do_not_overlap_are_sharded_and_ties_are_named():
    def scenario(run):
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(7)))
        flat, columns = torch.randn(2 * WIDTH**2) / 5, torch.randn(WIDTH, 2 * WIDTH) / 5
        views = [*flat.view(2, WIDTH, WIDTH), *columns.chunk(2, dim=1)]
        for layer, view in zip(layers, views, strict=False):
            layer.weight.data = view
        nn.utils.spectral_norm(layers[4])
        layers[6].weight.data = layers[5].weight.data
        records = []
        warned = warnings_of(lambda: records.append(run.fit(Regression(layers), vectors(24))))
        if run.layout:
            matrices = [p for p in layers.parameters() if p.ndim == 2]
            assert [hasattr(p, "to_local") for p in matrices] == [True] * 5 + [False] * 2
            assert run.rank or "net.5.weight does with net.6.weight" in "".join(warned)
        return records

    assert_matches_reference("2x1", scenario)


def test_load_safetensors_keeps_a_tie():
    layers = nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False))
    layers[1].weight.data = layers[0].weight.data
    save_file({f"{i}.weight": torch.ones(4, 4) for i in range(2)}, "tied.safetensors")
    load_safetensors(layers, "tied.safetensors")
    layers[0].weight.data.add_(1)
    assert_close(layers[1].weight.data, torch.full((4, 4), 2.0))


def on_meta(run):
    with torch.device("meta"):
        net = aliased_net()
    run.fit(Language(net=net), tokens())


def on_one_rank(run):
    model = Language(tied=False)
    if run.rank:
        model.net.head.weight.data = model.net.embed.weight.data
    run.fit(model, tokens())


def across_models(run):
    fabric, (frozen, twin, trained) = launched(run), (nn.Linear(4, 4) for _ in range(3))
    for model in (twin, trained):
        model.weight.data = frozen.weight.data
    for model in (frozen, twin):
        fabric.setup_module(model.requires_grad_(False))
    trained.other, trained.weight = trained.weight, None
    fabric.setup_module(trained)


REFUSED = {
    "across models": (across_models, "other shares its memory with weight of a model"),
    "on the meta device": (on_meta, "net.embed.weight and net.head.weight share their memory"),
    "on one rank": (on_one_rank, "rank 1 has net.embed.weight in the memory of net.head.weight"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_tie_that_cannot_hold_is_refused(case):
    assert_refused("2x1", *REFUSED[case])


@pytest.mark.extended
@pytest.mark.parametrize("start_method", ["spawn", "forkserver", "fork"])
@pytest.mark.slow_path("since they share memory")
def test_ties_outlast_the_launch(start_method):
    def parent(_):
        model = Language(net=aliased_net())
        strategy = Sharded2DStrategy(start_method=start_method)
        trainer = Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **QUIET)
        trainer.fit(model, DataLoader(tokens(), 6, shuffle=True))
        return weights_of(model)

    expected = reference(lambda run: run.fit(Language(net=aliased_net()), tokens()))
    assert_close(in_a_parent(parent), expected["weights"])
