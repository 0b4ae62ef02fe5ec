"""Where a plan comes from, and that it is proved before it is used."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharded import Sharded2DStrategy
from tests.families import tiny
from tests.harness import (
    LAYOUTS,
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
)
from tests.models import (
    MLP,
    VOCABULARY,
    WIDTH,
    Attention,
    Language,
    Regression,
    tokens,
    vectors,
)

MLP_PLAN = {
    "net.layers.*.mlp.gate_proj": "colwise",
    "net.layers.*.mlp.up_proj": "colwise",
    "net.layers.*.mlp.down_proj": "rowwise",
}


def plan_of_matching_run(make, data, layout="1x2", **strategy):
    """Trains as the reference does, and returns the plan as (styles, text)."""

    def scenario(run):
        record = run.fit(make(), data, strategy=strategy)
        plan = run.layout and run.last_trainer.strategy.plan
        return record, plan and (plan.styles, str(plan))

    (first, plan), *others = launch(layout, scenario)
    assert_close(first, reference(scenario)[0])
    for other, _ in others:
        assert_identical(other, first)
    return plan


def test_usual_names_are_split_and_a_per_head_norm_is_summed():
    styles, text = plan_of_matching_run(Language, tokens())
    assert len(styles) == 16
    assert styles["net.layers.1.attn.k_proj"] == "colwise"
    assert styles["net.layers.1.mlp.down_proj"] == "rowwise"
    assert "q_norm.weight summed" in text
    assert (styles["net.embed"], styles["net.head"]) == (
        "embedding_rowwise",
        "colwise_gather_output",
    )


def test_attention_that_casts_to_bf16_inside_is_split():
    # A GPU's kernels round differently for each shape, by far less than fp32's tolerance.
    roundings = itertools.cycle([1 - 1e-5, 1 + 1e-5])

    class Flash(nn.Module):
        def __init__(self, width=512):
            super().__init__()
            for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
                self.add_module(name, nn.Linear(width, width, bias=False))

        def forward(self, x):
            layers = self.q_proj, self.k_proj, self.v_proj
            x = x * next(roundings)
            heads = [f(x).unflatten(-1, (-1, 32)).transpose(1, 2).bfloat16() for f in layers]
            y = F.scaled_dot_product_attention(*heads, is_causal=True)
            return self.o_proj(y.transpose(1, 2).flatten(2).float())

    def scenario(run):
        model, data = Regression(Flash()), torch.randn(12, 64, 512)
        model.example_input_array = data[:2]
        run.fit(model, data)
        return str(run.last_trainer.strategy.plan)

    plan = launch("1x2", scenario)[0]
    assert "colwise" in plan and "whole" not in plan, plan


class RMS(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class SoftmaxInTraining(nn.Module):
    def forward(self, x):
        return x.softmax(-1) if self.training else x


class OnlyGradientMixes(nn.Module):
    def forward(self, x):
        return x + (x.mean(-1, keepdim=True) - x.mean(-1, keepdim=True).detach())


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (partial(nn.Softmax, -1), "its output is off"),
        (RMS, "its output is off"),
        (SoftmaxInTraining, "its output is off"),
        (OnlyGradientMixes, "the gradient of"),
        (partial(nn.LayerNorm, 42), "raises RuntimeError"),
    ],
)
def test_wrong_guess_falls_back_with_the_reason(between, reason):
    def make():
        model = Language(mlp=lambda: MLP(between=between()))
        for layer in model.net.layers:  # With these weights, any split gives the right output.
            nn.init.zeros_(layer.mlp.down_proj.weight)
        return model

    styles, text = plan_of_matching_run(make, tokens())
    assert "net.layers.0.attn.q_proj" in styles
    assert not any(".mlp." in name for name in styles)
    assert "net.layers.*.mlp (2): whole: once split" in text
    assert reason in text


def test_one_odd_block_among_alike_ones_is_checked_by_itself():
    def make():
        model = Language(layers=3)
        model.net.layers[1].mlp.between = nn.Softmax(-1)
        return model

    styles, _ = plan_of_matching_run(make, tokens())
    assert [f"net.layers.{i}.mlp.up_proj" in styles for i in range(3)] == [True, False, True]


def test_dropout_on_a_whole_activation_between_split_layers_is_that_of_one_device():
    class Noisy(MLP):
        def forward(self, x):
            gate = self.gate_proj(x)
            return self.down_proj(gate * self.up_proj(F.dropout(x, 0.5, self.training)))

    assert len(plan_of_matching_run(lambda: Regression(Noisy()), vectors())[0]) == 3


def test_block_that_stores_a_result_of_split_activations_falls_back():
    class Stores(nn.Module):
        def forward(self, x):
            self.activity = x.abs().mean()
            return x

    class Penalized(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.net.between.activity

    assert plan_of_matching_run(lambda: Penalized(MLP(between=Stores())), vectors())[0] == {}


def test_argument_that_the_probe_left_out():
    class Scalable(MLP):
        def forward(self, x, inner=1.0, outer=1.0):
            return self.down_proj(self.gate_proj(x) * self.up_proj(x) * inner) * outer

    class Conditioned(Regression):
        def training_step(self, batch, batch_idx):
            return self.net(batch, **{self.argument: self.scale.exp()}).square().mean()

    def make(argument):
        model = Conditioned(Scalable())
        model.argument, model.scale = argument, nn.Parameter(torch.zeros(1))
        return model

    for argument in ("outer", "inner"):
        styles, text = plan_of_matching_run(partial(make, argument), vectors())
        assert len(styles) == 3 and "gathers" not in text


def test_wrong_plan_of_the_user_names_the_block():
    def scenario(run):
        model = Language(mlp=lambda: MLP(between=nn.Softmax(-1)))
        run.fit(model, tokens(), strategy={"tp_plan": MLP_PLAN})

    assert_refused("2x2", scenario, "cannot split net.layers.0.mlp", "output is off", '"replicate"')


class NeedsRealBatch(nn.Module):
    """No made-up input gets through `forward`, or through the block's."""

    def __init__(self, between=None):
        super().__init__()

        class Picky(MLP):
            def forward(self, x, scale):
                return super().forward(x) * float(scale)

        self.blocks = nn.ModuleList(Picky(between=between and between()) for _ in range(2))

    def forward(self, x):
        assert len(x) == 12 or x.shape == (3, WIDTH)
        return self.blocks[1](x + self.blocks[0](x, 2.0), 0.5)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.gain


@pytest.mark.slow_path("softmax needs them whole")
def test_block_that_no_probe_reaches_is_guarded():
    styles, text = plan_of_matching_run(lambda: Regression(NeedsRealBatch(Gain)), vectors())
    assert len(styles) == 6
    assert text.endswith("[found by names, guarded]")

    def wrong(example):
        model = Regression(NeedsRealBatch(partial(nn.Softmax, -1)))
        model.example_input_array = example
        return model

    assert "softmax needs them whole" in plan_of_matching_run(lambda: wrong(None), vectors())[1]
    own = {"tp_plan": {key.replace("layers.*.mlp", "blocks.*"): v for key, v in MLP_PLAN.items()}}
    styles, text = plan_of_matching_run(lambda: wrong(None), vectors(), **own)
    assert len(styles) == 6 and "[tp_plan, guarded]" in text
    assert plan_of_matching_run(lambda: wrong(torch.zeros(3, WIDTH)), vectors())[0] == {}


def test_check_leaves_no_trace_and_holds_one_block_at_a_time():
    class Stateful(MLP):
        def __init__(self):
            super().__init__(between=nn.Dropout(0.5))
            self.register_buffer("calls", torch.zeros(()))
            self.cache = {"seen": []}

        def forward(self, x):
            self.calls += 1
            self.cache["seen"].append(random.random() + np.random.rand())
            return super().forward(x)

    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    class Watched(Language):
        def on_fit_start(self):
            self.found = draws(), [(int(x.mlp.calls), x.mlp.cache) for x in self.net.layers]

    def scenario(run):
        model = Watched(mlp=Stateful)
        random.seed(1)
        np.random.seed(1)
        run.fit(model, tokens(), limit_train_batches=0)
        return model.found, run.layout and len(run.last_trainer.strategy.plan.styles)

    found, split = launch("1x2", scenario)[1]
    assert split == 16
    assert found == reference(scenario)[0]
    assert found[1] == [(0, {"seen": []})] * 2


def test_users_entries_override_and_name_any_layers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair = nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH))
            self.wide, self.narrow = nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)
            self.known, self.left = MLP(), MLP()

        def forward(self, x):
            return self.left(self.known(self.narrow(self.wide(self.pair(x)).softmax(-1))))

    plan = {
        "net.pair.0": " Colwise",
        "net.pair.2": "rowwise",
        "net.wide": "colwise_gather_output",
        "net.narrow": "rowwise_split_input",
        "net.left": "replicate",
    }
    styles, text = plan_of_matching_run(lambda: Regression(Odd()), vectors(), "2x2", tp_plan=plan)
    assert {name.split(".")[1] for name in styles} == {"pair", "wide", "narrow", "known"}
    assert "net.left.up_proj: whole: tp_plan says so" in text


def test_guess_that_sizes_rule_out_stays_whole():
    styles, text = plan_of_matching_run(
        lambda: Language(attn=partial(Attention, 9, 3), mlp=partial(MLP, 41)), tokens()
    )
    assert set(styles) == {"net.embed", "net.head"}
    assert "9 heads and 3 KV heads" in text
    assert "a width of 41" in text


def test_layer_called_past_its_block_or_hooked_later_gives_its_whole_result():
    class Reaching(Language):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                layer = self.net.layers[1].attn.k_proj
                layer.register_forward_hook(lambda *call: call[2].softmax(-1))

        def training_step(self, batch, batch_idx):
            mlp = self.net.layers[0].mlp
            hidden = mlp.up_proj(self.net.embed(batch)).softmax(-1)
            return mlp.down_proj(hidden).square().mean() + self.loss(batch)

    assert len(plan_of_matching_run(Reaching, tokens())[0]) == 16


def test_layer_called_past_a_block_with_stored_sizes():
    class Reaching(Language):
        def training_step(self, batch, batch_idx):
            return self.net.layers[0].attn.q_proj(self.net.embed(batch)).cos().mean()

    assert len(plan_of_matching_run(Reaching, tokens())[0]) == 16


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("llama", {"tie_word_embeddings": True}, {"net.lm_head": "colwise_gather_output"}),
        ("qwen3", {}, {"net.model.layers.1.self_attn.q_proj": "colwise"}),
        ("phi3", {}, {"net.model.layers.1.mlp.down_proj": "rowwise_split_input"}),
    ],
)
def test_declared_plan_of_a_hugging_face_model(family, options, expected):
    styles, text = plan_of_matching_run(partial(tiny, family, **options), tokens(), "2x2")
    assert expected.items() <= styles.items(), text
    assert "declared by the model, checked" in text
    assert "whole: once" not in text


def test_unknown_declared_style_keeps_its_block_whole():
    def make():
        model = tiny("llama")
        model.net.tp_plan["model.layers.*.mlp.act_fn"] = "from_the_future"
        return model

    styles, text = plan_of_matching_run(make, tokens())
    assert "net.model.layers.0.self_attn.q_proj" in styles
    assert not any(".mlp." in name for name in styles)
    assert "from_the_future" in text


@pytest.mark.parametrize(
    ("plan", "phrases"),
    [
        ({"net.layer.*.mlp.up_proj": "colwise"}, ['Did you mean "net.layers.*.mlp.up_proj"']),
        (
            {"net.layers.*.attn.q_proj": "colwise"},
            ["cannot split net.layers.0.attn", "3 heads", "1 or 3"],
        ),
        ({"net.head": "colwise"}, ["colwise_gather_output"]),
        ({"net.norm": "colwise_gather_output"}, ["LayerNorm, not a plain nn.Linear"]),
        ({"net.head": "rowwise_split_input"}, ["shares net.embed.weight"]),
    ],
)
def test_bad_plan_is_refused(plan, phrases):
    def scenario(run):
        run.fit(Language(attn=partial(Attention, 3, 3)), tokens(), strategy={"tp_plan": plan})

    assert_refused("1x2", scenario, *phrases)


def test_unknown_style_is_refused_at_once():
    with pytest.raises(ValueError, match='Did you mean "colwise"'):
        Sharded2DStrategy(tp_plan={"net.a": "columnwise"})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_meta", [False, True])
def test_module_written_for_model_parallel_strategy(layout, on_meta):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    class ByHand(Regression):
        def configure_model(self):
            if self.device_mesh is None:
                return
            tp, dp = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            for block in self.net[:2]:
                if tp.size() > 1:
                    parallelize_module(block, tp, plan | {"down_proj": RowwiseParallel()})
                if dp.size() > 1:
                    fully_shard(block, mesh=dp)

    def make():
        return ByHand(nn.Sequential(MLP(48), MLP(48), nn.Linear(WIDTH, WIDTH)))

    def scenario(run):
        run.fit(make(), vectors(), callbacks=[], gradient_clip_val=0.1)
        run.last_trainer.save_checkpoint(f"{run.layout}.ckpt")
        with torch.device("meta" if on_meta and run.layout else "cpu"):
            model = make()
        return run.fit(
            model, vectors(), ckpt_path=f"{run.layout}.ckpt", max_epochs=2, gradient_clip_val=0.1
        )

    assert len(assert_matches_reference(layout, scenario)["losses"]) == 4


class GroupedInOneLayer(nn.Module):
    """One layer makes all queries, then the keys and values of fewer heads, as in litgpt."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, (4 + 2 + 2) * 6), nn.Linear(24, WIDTH)

    def forward(self, hidden, scale):
        batch, length, _ = hidden.shape
        parts = self.qkv(hidden).split((24, 12, 12), dim=-1)
        query, key, value = (part.view(batch, length, -1, 6).transpose(1, 2) for part in parts)
        key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
        mixed = F.scaled_dot_product_attention(query * scale, key, value, is_causal=True)
        return self.proj(mixed.transpose(1, 2).reshape(batch, length, 24))


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)
        self.embed, self.attn = nn.Embedding(VOCABULARY, WIDTH), GroupedInOneLayer()

    def forward(self, ids):
        return self.lm_head(self.attn(self.embed(ids), 0.5))


def test_fused_grouped_query_attention_of_a_model_that_defines_its_head_first():
    def make():
        model = Language()
        model.net = HeadFirst()
        return model

    styles, text = plan_of_matching_run(make, tokens(12))
    assert (styles["net.attn.qkv"], styles["net.attn.proj"]) == ("colwise", "rowwise"), text
