"""Context parallelism against one device. A layout such as "2x1c2" has two such ranks."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks import context
from benchmarks.launch import results_of
from lightning_sharded import Sharded2DStrategy
from tests.families import Supervised, mixture, padded, tiny, with_lora
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    command,
    in_tiers,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import WIDTH, Attention, Language, Layer, Net, adamw, cross_entropy, sgd, tokens
from tests.parallel.test_models import FEW_KV_HEADS, MODELS
from tests.programs.idioms import IDIOMS
from tests.programs.program import Program

GATHERS = "Context parallelism gathers the tokens for"


def packed(batch):
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4], device=batch.device).expand_as(batch)
    return {"input_ids": batch, "position_ids": positions, "labels": batch, "use_cache": False}


def odd(batch):
    return {"input_ids": batch[:, :7], "labels": batch[:, :7]}


def given(inputs, make, *args, **options):
    return lambda: Supervised(make(*args, **options).net, inputs)


BATCHES = {
    "padded, with a window": given(padded, tiny, "mistral", sliding_window=3),
    "packed": given(packed, tiny, "qwen3"),
    "odd, eager, one kv head": given(
        odd, tiny, "llama", attn_implementation="eager", num_key_value_heads=1
    ),
    "experts": given(odd, mixture, "mixtral", output_router_logits=True),
    "exchanged at the kernel": given(padded, tiny, "phi3"),
}


def train_each(makers, layout, stays_split=True, **options):
    def scenario(run):
        records = {}
        for name, make in makers.items():
            torch.manual_seed(0)

            def fit(name=name, make=make):
                records[name] = run.fit(make(), tokens(24), **options)

            gathers = [warning for warning in warnings_of(fit) if "gathers" in warning]
            assert not (stays_split and gathers), (name, gathers)
        return records

    assert_matches_reference(layout, scenario)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["1x1c2", "1x2c2"])
def test_kinds_of_batch_and_attention_keep_their_tokens_split(layout):
    train_each(BATCHES, layout)


def test_attention_fills_the_callers_own_list():
    def noting(module, query, *args, lengths=None, **kwargs):
        if lengths is not None:
            lengths.append(query.shape[-2])
        return sdpa_attention_forward(module, query, *args, **kwargs)

    def scenario(run):
        AttentionInterface.register("noting", noting)
        model, lengths = tiny("llama", attn_implementation="noting"), []
        run.fit(model, tokens(12))
        with torch.no_grad():
            model.net(tokens(2), lengths=lengths)
        return lengths

    assert launch("1x1c2", scenario) == [[8, 8]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["1x1c2", "1x2c2"])
@pytest.mark.parametrize("name", MODELS | FEW_KV_HEADS)
def test_family(name, layout):
    make = (MODELS | FEW_KV_HEADS)[name]
    train_each({name: make}, layout, stays_split=False)


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x1c2", "1x2c2", "1x1c4"])
def test_with_recomputation_accumulation_clipping_and_uneven_validation(layout):
    def scenario(run):
        model = Language()
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        strategy = {"activation_checkpointing": True}
        data = [torch.cat([each, each.flip(0)], 1) for each in (tokens(), tokens(13))]
        record = run.fit(model, *data, strategy=strategy, **options)
        if run.layout:
            assert model.device_mesh["context_parallel"].size() == run.cp
            assert "exchanges its tokens" in str(run.last_trainer.strategy.plan)
        return record

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "1x2c2"], quick=1, in_ci=1))
def test_generate_and_predict(layout):
    def scenario(run):
        model = tiny("llama")
        model.predict_step = lambda batch: model.net(batch).logits
        (logits,) = run.trainer().predict(model, run.loader(tokens(12), shuffle=False))
        inputs = padded(tokens(3))
        inputs = {
            "input_ids": inputs["input_ids"],
            "attention_mask": inputs["attention_mask"].flip(1),
        }
        return logits, model.net.eval().generate(**inputs, max_new_tokens=4, num_beams=2)

    assert_matches_reference(layout, scenario)


def shifted(model, batch):
    logits = model(batch)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), batch[:, 1:].flatten())


def classes_second(model, batch):
    labels = batch.masked_fill(batch < 9, -100)
    each = F.cross_entropy(model(batch).transpose(1, 2), labels, reduction="none")
    return each.sum(1).square().mean() / 100


def log_probabilities(model, batch):
    return -model(batch)[:, :-1].log_softmax(-1).gather(-1, batch[:, 1:, None]).mean()


def written_after_slicing(model, batch):
    logits = model(batch)
    view = logits[:, :-1]
    copy = view.contiguous().mul_(2)
    logits.mul_(0.5)
    return cross_entropy(view + copy, batch)


def slice_gathered_after_its_view(model, batch):
    view = model(batch)[:, :-1]
    flat, copy = view.reshape(-1, view.shape[-1]), view.contiguous()
    of_copy = copy.view(flat.shape)
    copy /= 2
    return view.mean(1).square().mean() + F.cross_entropy(flat + of_copy, batch[:, 1:].flatten())


def other_spellings(model, batch):
    logits = model(batch) + 0
    assert logits.new_empty(np.int64(3)).shape == (3,)
    dropped = F.dropout(logits[:, :-1].transpose(0, 1), 0.5).square().mean()
    return logits.sort(axis=1).values[:, 0].mean() + logits.chunk(2, axis=1)[0].mean() + dropped


def slice_in_a_checkpoint(model, batch):
    logits = model(batch)
    loss = checkpoint(cross_entropy, logits[:, :-1], batch, use_reentrant=False)
    return loss + logits.mean(1).square().mean()


def gradient_penalty(model, batch):
    loss, mlp = cross_entropy(model(batch[:, :-1]), batch), model.net.layers[0].mlp
    weights = [mlp.up_proj.weight, model.net.norm.weight]
    grads = torch.autograd.grad(loss, weights, retain_graph=True)
    return loss * (1 + sum(grad.square().sum() for grad in grads))


def with_loss(function):
    model = Language()
    model.loss = partial(function, model)
    return model


def test_usual_losses_keep_the_logits_split():
    losses = shifted, classes_second, log_probabilities
    train_each({f.__name__: partial(with_loss, f) for f in losses}, "1x1c2")


class Convolved(Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x + self.conv(x.mT).mT + x.cumsum(1) / 8)


class GathersItsInputLate(Layer):
    def forward(self, x):
        return self.mlp(x.flatten(0, 1).tanh()).view_as(x) + x.flip(1)


@pytest.mark.slow_path("gathers the tokens for flip")
def test_recomputation_of_a_block_that_gathers_its_input():
    def scenario(run):
        model = Language()
        model.net.layers[1] = GathersItsInputLate(attn=nn.Identity)
        return run.fit(model, tokens(24), strategy={"activation_checkpointing": True})

    assert_matches_reference("1x1c2", scenario)


class WritesToItsInput(Layer):
    def forward(self, x):
        x += super().forward(x.clone())


class Mixing(Net):
    def __init__(self):
        super().__init__(layers=0)
        self.layers.extend([WritesToItsInput(), Convolved()])

    def forward(self, ids):
        self.layers[0](x := self.embed(ids))
        return self.head(self.layers[1](x))


@pytest.mark.slow_path("gathers the tokens")
def test_code_that_mixes_or_writes_to_tokens_is_right_and_a_gather_is_reported():
    def scenario(run):
        losses = written_after_slicing, slice_gathered_after_its_view, other_spellings
        losses += slice_in_a_checkpoint, gradient_penalty
        records = [run.fit(with_loss(f), tokens(24)) for f in losses]
        model = Language(net=Mixing())
        caught = warnings_of(lambda: records.append(run.fit(model, tokens(24), tokens(12))))
        with torch.inference_mode():
            expanded = torch.ones(1, 6, WIDTH).expand(2, -1, -1)
            records.append(model.net.layers[1](expanded).tolist())
        if run.layout and run.rank == 0:
            assert sum(f"{GATHERS} conv1d" in warning for warning in caught) == 1
        return records

    assert_matches_reference("1x1c2", scenario)


def test_dropout_between_blocks_is_one_devices_and_in_attention_is_recomputed_alike():
    def between_blocks(run):
        return run.fit(Language(dropout=0.3), tokens(24))

    assert_matches_reference("1x1c2", between_blocks)

    def in_attention(run):
        records = []
        for recomputes in (False, True):
            torch.manual_seed(0)
            model = tiny("llama")
            for layer in model.net.model.layers:
                layer.self_attn.attention_dropout = 0.5
            strategy = {"activation_checkpointing": recomputes}
            records.append(run.fit(model, tokens(24), strategy=strategy))
        return records

    first, second = launch("1x1c2", in_attention)
    assert_identical(first, second)
    assert_close(first[0], first[1])


@pytest.mark.parametrize("share", in_tiers(range(11), quick=0, in_ci=1))
@pytest.mark.slow_path("needs them whole", "gathers the tokens")
def test_each_idiom(share):
    Program(share, list(IDIOMS)[share::11], layouts=("1x1c2",)).check()


@pytest.mark.both_engines
def test_checkpoints_move_between_experts_context_and_plain_layouts(capsys):
    def fit(epochs, run):
        model = mixture("mixtral")
        model.make_optimizer = adamw
        path = f"{epochs - 1}.ckpt" if run.layout and epochs > 1 else None
        run.fit(model, tokens(24), max_epochs=epochs, ckpt_path=path)
        run.last_trainer.save_checkpoint(f"{epochs}.ckpt" if run.layout else "alone.ckpt")
        return weights_of(model)

    for epochs, layout in enumerate(["1x2c2", "2x1", "1x1c2", "1x2"], start=1):
        weights = launch(layout, partial(fit, epochs))[0]
    assert_close(weights, reference(partial(fit, 4)))
    command("inspect", "1.ckpt")
    assert "layout: 1x2 with context 2" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["2x1c2", "1x2c2"])
@pytest.mark.parametrize(
    "option", ["replicas", "bf16", "own checkpointing", "reentrant", "hidden states", "dora"]
)
def test_with_other_options(option, layout):
    def scenario(run):
        model, options = tiny("llama", use_cache=False), {}
        if option == "replicas":
            options = {"strategy": {"replicate_size": run.dp}}
        elif option == "bf16":
            options = {"precision": "bf16-mixed"}
        elif option == "dora":
            with_lora(model, use_dora=True)
        elif option == "hidden states":
            options = {"strategy": {"activation_checkpointing": True}}
            model.loss = lambda batch: sum(
                states[:, 1:].square().mean()
                for states in model.net(batch, output_hidden_states=True).hidden_states
            )
        else:
            model.net.gradient_checkpointing_enable(
                gradient_checkpointing_kwargs={"use_reentrant": option == "reentrant"}
            )
        return run.fit(model, tokens(24), **options)

    assert_matches_reference(layout, scenario, 2e-2 if option == "bf16" else 1e-5)


@pytest.mark.extended
def test_fabric():
    def scenario(run):
        fabric, net = launched(run), Net()
        model, optimizer = fabric.setup(net, sgd(net))
        for batch in tokens(24).split(12):
            fabric.backward(cross_entropy(model(batch[:, :-1]), batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(net)

    assert_matches_reference("1x1c2", scenario)


@pytest.mark.parametrize(
    ("tokens", "limits"),
    [(1024, {2: 0.6}), pytest.param(8192, {2: 0.6, 4: 0.35}, marks=pytest.mark.slow)],
)
def test_peak_bytes_fall_with_the_ranks(tokens, limits):
    def peak(ranks):
        def work():
            return context.measure({"cp": ranks}, context.llama(64, 2, 1024), tokens)[0]

        return max(results_of(ranks, work, seconds=600))

    alone = peak(1)
    assert all(peak(ranks) < limit * alone for ranks, limit in limits.items())


def test_too_few_heads_are_refused_with_the_sizes_that_work():
    def scenario(run):
        run.fit(Language(attn=partial(Attention, 3, 3)), tokens())

    assert_refused("1x1c2", scenario, "it has 3 heads", "context_parallel_size of: 1, 3.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel_size": "auto"}, "is not a size"),
        ({"sequence_parallel": True}, "Leave sequence_parallel out"),
    ],
)
def test_settings_that_cannot_work(options, message):
    with pytest.raises(ValueError, match=message):
        Sharded2DStrategy(**{"context_parallel_size": 2} | options)


class CallsAlone(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.is_global_zero and batch_idx == 2:
            module(batch)


class ReadsLogitsAlone(Language):
    def training_step(self, batch, batch_idx):
        logits = self(batch[:, :-1])
        if self.global_rank == 0 and batch_idx == 2:
            logits.tolist()
        return cross_entropy(logits, batch)


@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "2x1c2", "1x2c2"], quick=0, in_ci=1))
@pytest.mark.parametrize("case", ["call", "logits"])
def test_code_on_one_rank_alone_raises_and_does_not_hang(case, layout):
    def scenario(run):
        model = Language() if case == "call" else ReadsLogitsAlone()
        run.fit(model, tokens(), callbacks=[CallsAlone()] if case == "call" else [])

    assert_refused(layout, scenario, "out of step", seconds=40)
