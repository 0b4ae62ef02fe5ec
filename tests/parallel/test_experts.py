"""Mixtures of experts over the tensor-parallel peers, against one device."""

from functools import partial

import pytest
import torch
from torch import nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lightning_sharded import global_load_balancing_loss
from lightning_sharded.parallel.tensor.layers.upstream import SKIPS_ROUTES, can_skip_routes
from tests.families import CausalLM, mixture, padded, with_lora
from tests.harness import (
    assert_close,
    assert_matches_reference,
    assert_refused,
    in_tiers,
)
from tests.models import MLP, WIDTH, Language, tokens


def experts_of(run):
    styles = run.last_trainer.strategy.plan.styles
    return [path for path, style in styles.items() if style == "experts"]


def share_held(model):
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    return held / sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    "family",
    in_tiers(
        ["gpt_oss", "deepseek_v3", "mixtral", "qwen3_moe", "llama4_text", "ergo"], quick=2, in_ci=4
    ),
)
def test_a_rank_holds_under_60_percent_at_1x2(family):
    def scenario(run):
        model = mixture(family)
        record = run.fit(model, tokens(24))
        assert run.layout is None or (experts_of(run) and share_held(model) < 0.6)
        return record

    assert_matches_reference("1x2", scenario)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_uneven_experts_with_sharding_recomputation_and_generation():
    def scenario(run):
        model = mixture("mixtral", "eager", num_local_experts=3)
        record = run.fit(model, tokens(24), strategy={"activation_checkpointing": True})
        assert run.layout is None or len(experts_of(run)) == 2
        prompt = tokens(2)[:, :4].to(run.device)
        return record, model.net.to(run.device).eval().generate(prompt, max_new_tokens=3)

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("kernel", in_tiers(["eager", "grouped_mm", "batched_mm"], quick=2))
def test_a_rank_whose_experts_get_no_token_stays_in_step(kernel):
    def scenario(run):
        model = mixture("gpt_oss", kernel)
        for layer in model.net.model.layers:
            layer.mlp.router.bias.data[:2] += 30
        return run.fit(model, tokens(24))

    gradients = assert_matches_reference("1x2", scenario)["grads"][-1]
    by_expert = gradients["net.model.layers.0.mlp.experts.down_proj"].flatten(1).norm(dim=1)
    assert by_expert[:2].all() and not by_expert[2:].any()


@pytest.mark.parametrize("kernel", ["grouped_mm", "batched_mm", "auto"])
def test_upstream_kernels_skip_a_route_past_their_experts(kernel):
    experts = mixture("mixtral", kernel).net.model.layers[0].mlp.experts
    hidden, routes, weights = torch.randn(3, 32), torch.tensor([[0], [3], [1]]), torch.ones(3, 1)
    expected = experts(hidden, routes, weights)
    assert can_skip_routes(experts)
    setattr(experts, SKIPS_ROUTES, True)
    found = experts(hidden, torch.tensor([[0], [4], [1]]), weights)
    assert_close(found, expected * torch.tensor([[1], [0], [1]]))


class Stacked(nn.Module):
    """With the weights before the indices, and a parameter that all experts share."""

    def __init__(self, count):
        super().__init__()
        self.n_experts, self.act = count, nn.GELU()
        self.up = nn.Parameter(torch.randn(count, WIDTH, 10) / 5)
        self.down = nn.Parameter(torch.randn(count, 10, WIDTH) / 3)
        self.gain = nn.Parameter(torch.rand(10))

    def forward(self, x, weights, indices):
        out = torch.zeros_like(x)
        for expert in range(self.n_experts):
            share = (weights * (indices == expert)).sum(-1, keepdim=True)
            out = out + share * ((self.act(x @ self.up[expert]) * self.gain) @ self.down[expert])
        return out


class Routed(nn.Module):
    def __init__(self, count=4, flattens=True):
        super().__init__()
        self.router, self.experts, self.shared = nn.Linear(WIDTH, count), Stacked(count), MLP()
        self.flattens = flattens

    def forward(self, x):
        rows = x.flatten(0, 1) if self.flattens else x
        mixed = self.experts(rows, *self.router(rows).softmax(-1).topk(2))
        return mixed.view_as(x) + self.shared(x)


class Listed(nn.Module):
    """The last expert gets no token."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(MLP() for _ in range(3))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(chosen == number)
            out = out.index_add(0, own, expert(rows[own]) * weights[own, None])
        return out.view_as(x)


PLAN = {"tp_plan": {"net.layers.*.mlp.experts": "experts"}}


@pytest.mark.parametrize(
    ("mlp", "split", "layout"),
    [
        (Routed, "experts.up", "1x2"),
        (Listed, "experts.2.up_proj.weight", "1x2"),
        pytest.param(
            partial(Routed, flattens=False), "experts.up", "1x2", marks=pytest.mark.extended
        ),
        pytest.param(Listed, "experts.2.up_proj.weight", "1x2c2", marks=pytest.mark.slow),
        pytest.param(Routed, "experts.up", "1x2c2", marks=pytest.mark.slow),
    ],
)
def test_style_on_experts_of_your_own(mlp, split, layout):
    def scenario(run):
        model, widths = Language(mlp=mlp), []
        if mlp is Routed:
            act = model.net.layers[1].mlp.experts.act
            act.register_forward_hook(lambda *call: widths.append(tuple(call[2].shape)))
        record = run.fit(model, tokens(24), strategy=PLAN)
        weight = model.get_parameter(f"net.layers.0.mlp.{split}")
        assert run.layout is None or weight.placements[1].is_shard(0)
        return record, widths

    assert_matches_reference(layout, scenario)


class MixesExperts(Routed):
    def __init__(self):
        super().__init__()
        self.experts.__class__ = Centered


class Centered(Stacked):
    def forward(self, x, weights, indices):
        return super().forward(x @ self.up.mean(0) @ self.down.mean(0), weights, indices)


@pytest.mark.parametrize(
    ("mlp", "layout", "phrase"),
    [
        (MixesExperts, "1x2", "once split its output is off"),
        pytest.param(
            partial(Routed, 2),
            "1x3",
            "2 experts, which only a tensor_parallel_size of 1 or 2",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_experts_that_cannot_be_split_are_refused(mlp, layout, phrase):
    assert_refused(layout, lambda run: run.fit(Language(mlp=mlp), tokens(), strategy=PLAN), phrase)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["compile", "sequence_parallel", "cpu_offload", "lora", "lora on experts", "bf16"]
)
def test_with_other_options(option):
    def scenario(run):
        model, options = mixture("qwen3_moe"), {}
        if option == "lora":
            with_lora(model, target_modules=["q_proj"])
        elif option == "lora on experts":
            with_lora(model, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
        elif option == "bf16":
            options = {"precision": "bf16-mixed"}
        else:
            options = {"strategy": {option: True}}
        return run.fit(model, tokens(36), **options)

    assert_matches_reference("2x2", scenario, 2e-2 if option == "bf16" else 1e-5)


class Balanced(CausalLM):
    """One device uses Hugging Face's own function."""

    def loss(self, batch):
        inputs = padded(batch)
        routed = self.net.model(batch, inputs["attention_mask"], output_router_logits=True)
        if self.trainer.world_size == 1:
            return load_balancing_loss_func(routed.router_logits, 4, 2, inputs["attention_mask"])
        return global_load_balancing_loss(self, routed.router_logits, 2, inputs["attention_mask"])


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("layout", ["2x2", "2x1c2"])
def test_global_load_balancing_loss_is_one_devices(layout):
    assert_matches_reference(
        layout, lambda run: run.fit(Balanced(net=mixture("mixtral").net), tokens(24))
    )
