"""A guarded block gives one device's numbers, and usual code in it sends nothing more."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from lightning_sharded import load_full_checkpoint
from lightning_sharded.parallel.tensor.activations import backend
from tests.families import tiny
from tests.harness import (
    CollectiveLog,
    assert_close,
    assert_matches_reference,
    count,
    launch,
    reference,
    warnings_of,
)
from tests.models import WIDTH, Language, Regression, tokens, vectors
from tests.parallel.test_plans import plan_of_matching_run
from tests.programs import blocks
from tests.runtime.test_options import compiles


class Styled(nn.Module):
    """`mix` takes q, k and v as (batch, tokens, width), with four heads."""

    def __init__(self, mix):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mix = mix

    def forward(self, x):
        return self.wo(self.mix(self.wq(x), self.wk(x), self.wv(x)))


def with_complex_positions(*qkv):
    q, k, v = (x.view(*x.shape[:2], 4, 6) for x in qkv)
    angles = torch.arange(q.shape[1] * 3.0, device=q.device).view(1, -1, 1, 3)
    turns = torch.polar(torch.ones_like(angles), angles)
    q, k = (
        torch.view_as_real(torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) * turns)
        .flatten(3)
        .type_as(x)
        for x in (q, k)
    )
    mixed = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    return mixed.transpose(1, 2).contiguous().view(*qkv[0].shape)


def with_einops(*qkv):
    q, k, v = (rearrange(x, "b t (h d) -> b h t d", h=4) for x in qkv)
    q = torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) + q
    scores = torch.einsum("bhid,bhjd->bhij", q, k)
    scores = scores - scores.amax(-1, keepdim=True).detach()
    return rearrange(
        torch.einsum("b h i j, b h j d -> b h i d", scores.softmax(-1), v), "b h t d -> b t (h d)"
    )


def with_heads_in_the_batch(*qkv):
    batch, length, _ = qkv[0].shape
    q, k, v = (x.view(batch, length, 4, 6).transpose(1, 2).reshape(-1, length, 6) for x in qkv)
    scores = torch.bmm(q, k.transpose(1, 2))
    scores *= 0.4
    scores.masked_fill_(torch.ones(length, length, device=q.device).triu(1).bool(), -1e9)
    mixed = torch.bmm(F.dropout(F.softmax(scores, dim=-1), 0.2), v)
    return mixed.view(batch, 4, length, 6).permute(0, 2, 1, 3).reshape(batch, length, WIDTH)


def with_slopes_and_a_buffer(*qkv):
    q, k, v = (x.unflatten(-1, (4, 6)).transpose(1, 2) for x in qkv)
    turned = torch.empty_like(k)
    turned[..., :3], turned[..., 3:] = -k[..., 3:], k[..., :3]
    slopes = 2.0 ** -torch.arange(4.0, device=q.device).view(4, 1, 1)
    scores = F.normalize(q, dim=-1) @ torch.cat([k, turned], 2).mT
    scores = torch.where(scores > 0, scores, 0.1 * scores) + slopes * torch.arange(
        scores.shape[-1], device=q.device
    )
    return (scores.softmax(-1) @ v.repeat(1, 1, 2, 1)).transpose(1, 2).flatten(2)


def collectives_of_last_step(run, model, **options):
    log = CollectiveLog()
    trainer = run.trainer(callbacks=[log] * bool(run.layout), **options)
    trainer.fit(model, run.loader(tokens(36)))
    calls = log.training[-1] if run.layout else []
    return [count(calls, name, "tensor_parallel") for name in ("all_reduce", "all_gather")]


def test_usual_ways_to_write_attention_gather_nothing():
    ways = (with_complex_positions, with_einops, with_heads_in_the_batch, with_slopes_and_a_buffer)

    def make():
        model = Language(layers=len(ways), mlp=blocks.FeedForward)
        for layer, way in zip(model.net.layers, ways, strict=True):
            layer.attn = Styled(way)
        return model

    styles, text = plan_of_matching_run(make, tokens(24))
    assert len(styles) == 7 * len(ways) + 2 and "gathers" not in text, text
    # Two for each block, those of the vocabulary, and one for the unsplit weights.
    sent = launch("1x2", lambda run: collectives_of_last_step(run, make()))[0]
    assert sent == [4 * len(ways) + 3, 1]


def test_cache_of_keys_stays_split_while_generating():
    class Cache:
        keys = values = torch.empty(0)

    class Caching(Styled):
        def forward(self, x, cache=None):
            q, k, v = (
                f(x).view(len(x), -1, 4, 6).transpose(1, 2) for f in (self.wq, self.wk, self.wv)
            )
            if cache is not None:
                k = cache.keys = torch.cat([cache.keys.to(k), k], 2)
                v = cache.values = torch.cat([cache.values.to(v), v], 2)
            return self.wo(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def scenario(run):
        model, cache = Language(layers=1, attn=partial(Caching, None)), Cache()
        run.fit(model, tokens(12))
        outputs = [vectors(2)[:, None].to(model.device)]
        with torch.inference_mode():
            for _ in range(3):
                outputs.append(model.net.layers[0].attn(outputs[-1], cache))
                cache.keys = cache.keys.index_select(0, torch.tensor([1, 0], device=model.device))
            assert not run.layout or "gathers" not in str(run.last_trainer.strategy.plan)
            return torch.cat(outputs).cpu(), cache.keys.sum(1).cpu()

    assert_matches_reference("1x2", scenario)


def test_block_with_an_unknown_operation_is_split_and_says_that_it_gathers():
    def takes_running_maxima(q, k, v):
        return (q * k + v).unflatten(-1, (-1, 6)).cummax(-1).values.flatten(-2)

    styles, text = plan_of_matching_run(lambda: Regression(Styled(takes_running_maxima)), vectors())
    assert len(styles) == 4 and "since cummax needs them whole" in text


def test_branch_that_gathers_warns_once():
    class Switching(Language):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.layers[1].mlp.modes = [("softmax", None)] if batch_idx else []

    def scenario(run):
        found = warnings_of(lambda: run.fit(Switching(mlp=blocks.FeedForward), tokens()))
        return [message for message in found if "gathers" in message]

    (message,) = launch("1x2", scenario)[0]
    assert "net.layers.*.mlp" in message and "softmax needs them whole" in message


def test_probes_leave_no_trace_in_hooks_globals_closures_or_classes():
    def scenario(run):
        seen, total = {"calls": []}, torch.zeros(())

        class Counted(blocks.FeedForward):
            calls = 0

            def forward(self, x):
                Counted.calls += 1
                seen["calls"].append(x.shape[-1])
                total.add_(1)
                return super().forward(x)

        model, hooked = Language(mlp=Counted), []
        model.net.layers[0].mlp.modes = [("auxiliary", None)]
        model.net.layers[0].register_forward_hook(lambda *_: hooked.append("own"))
        nn.modules.module.register_module_forward_pre_hook(lambda *_: hooked.append("global"))
        run.fit(model, tokens(12))
        return [Counted.calls, len(seen["calls"]), int(total), len(blocks.AUXILIARY)], hooked

    found = launch("2x2", scenario)[0]
    assert found == reference(scenario) and found[0] == [2, 2, 2, 1]


def test_profiler_leaves_blocks_split():
    def scenario(run):
        profiler = PyTorchProfiler("profiles", export_to_chrome=False)
        return [
            collectives_of_last_step(run, make(), profiler=profiler if profiles else None)
            for make in (Language, partial(tiny, "llama"))
            for profiles in (False, True)
        ]

    own, own_profiled, library, library_profiled = launch("1x2", scenario)[0]
    assert (own_profiled, library_profiled) == (own, library)


@pytest.mark.parametrize("change", ["layer", "forward", "from the start"])
@pytest.mark.slow_path("was replaced or resized", "softmax needs them whole")
def test_hugging_face_block_with_the_users_code_inside(change):
    def scenario(run):
        model = tiny("llama")
        mlp = model.net.model.layers[1].mlp

        def apply(batch=None, batch_idx=1):
            if batch_idx == 1 and change == "forward":
                mlp.act_fn.forward = partial(F.softmax, dim=-1)
            elif batch_idx == 1:
                mlp.act_fn = Late() if change == "from the start" else nn.Softmax(-1)

        class Late(nn.Module):
            def forward(self, x):
                return x.softmax(-1) if model.global_step else x

        if change == "from the start":
            apply()
        else:
            model.on_train_batch_start = apply
        return run.fit(model, tokens(36))

    assert_matches_reference("1x2", scenario)


def test_hugging_face_block_is_checked_again_when_a_flag_changes():
    def scenario(run):
        model = tiny("gpt2", num_key_value_heads=4, attn_implementation="eager")
        attention = model.net.transformer.h[1].attn
        model.on_train_batch_end = lambda *_: setattr(attention, "reorder_and_upcast_attn", True)
        record = run.fit(model, tokens(36))
        for block in run.last_trainer.strategy.plan.blocks if run.layout else ():
            if block.path.endswith("attn"):
                assert ("", "reorder_and_upcast_attn", True) in block.checked_with
        return record

    assert_matches_reference("1x2", scenario)


@compiles
def test_compiled_block_stays_split_and_follows_a_flag(monkeypatch):
    graphs = []

    def quick_compiler(module, inputs):
        def keep(graph, _):
            graphs.append(graph.code)
            return graph

        return aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, _: graph)(module, inputs)

    monkeypatch.setattr(backend, "default_compiler", quick_compiler)

    class Switching(Language):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.layers[0].mlp.modes = [("norm", None)] if batch_idx == 3 else []

    def scenario(run):
        model = Switching(layers=1, attn=blocks.Attention, mlp=blocks.FeedForward)
        record = run.fit(model, tokens(), strategy={"compile": True})
        names = ("all_reduce.default(", "all_gather_into_tensor.default(")
        return record, [[code.count(name) for name in names] for code in graphs]

    record, sent = launch("1x2", scenario)[0]
    assert_close(record, reference(scenario)[0])
    assert sent == [[2, 0], [2, 1]]


@pytest.mark.one_engine_will_do
def test_hook_inside_a_recomputed_block_fires_once():
    def scenario(run):
        model, widths = Language(), []
        layer = model.net.layers[0].mlp.up_proj
        layer.register_forward_hook(lambda _, args, output: widths.append(output.shape[-1]))
        return run.fit(model, tokens(24), strategy={"activation_checkpointing": True}), widths

    assert assert_matches_reference("1x2", scenario)[1] == [42, 42]


@pytest.mark.one_engine_will_do
@pytest.mark.slow_path("its result needs them whole")
def test_activations_that_a_block_keeps_or_returns():
    """As Grad-CAM looks at them, and as a running statistic reaches a checkpoint."""

    class Keeping(blocks.FeedForward):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(36))

        def changed(self, x, dim):
            self.kept = x.unflatten(-1, (4, 9))
            self.level = 0.9 * self.level + 0.1 * x.detach().flatten(0, 1).mean(0)
            return (self.kept * self.kept.softmax(-2)).flatten(-2)

    class Looking(Language):
        def training_step(self, batch, batch_idx):
            layer = self.net.layers[0]
            loss = self.loss(batch)
            self.seen = [torch.autograd.grad(loss, layer.mlp.kept, retain_graph=True)[0]]
            output, self.weights = layer.attn(self.net.embed(batch), need_weights=True)
            self.weights.retain_grad()
            return loss + output.square().sum() + self.weights[:, 0].square().sum()

    def scenario(run):
        model = Looking(attn=blocks.Attention, mlp=Keeping)
        record = run.fit(model, tokens(12))
        model.net.layers[0].mlp(torch.ones(1, 1, WIDTH, device=model.device))
        run.last_trainer.save_checkpoint(f"{run.layout}.ckpt")
        saved = load_full_checkpoint(f"{run.layout}.ckpt")["state_dict"]
        return record, model.seen, model.weights.grad, saved

    assert_matches_reference("1x2", scenario)
