"""Models that get their values shard by shard: on the meta device, or in configure_model."""

import copy
import resource
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.launch import Failure
from benchmarks.memory import PeakMemory, status_bytes
from lightning_sharded import load_safetensors
from lightning_sharded.init.deferred import Deferred, Draws, deferring
from tests.families import BuiltLate, CausalLM, tiny, tiny_config
from tests.harness import (
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    outcomes,
    weights_of,
)
from tests.models import Language, Net, adamw, tokens

WIDE = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 131, "head_dim": 32}


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_configure_model_gives_the_weights_that_one_device_draws():
    def scenario(run):
        torch.manual_seed(run.rank)
        return run.fit(
            BuiltLate(lambda: tiny("llama", tie_word_embeddings=True, **WIDE).net), tokens(24)
        )

    assert_matches_reference("2x2", scenario)


def test_deferred_weights_act_as_plain_ones():
    def build():
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(9))
        layers.append(nn.Embedding(128, 128, padding_idx=3))
        nn.init.trunc_normal_(layers[0].weight, std=0.02)
        nn.init.xavier_uniform_(layers[1].weight[5:9])
        layers[2].weight.data.normal_(0, 0.1).mul_(3)
        layers[2].weight.data[2] = 7
        layers[3].weight = layers[2].weight
        layers.append(copy.deepcopy(layers[2].float()))
        nn.init.zeros_(layers[4].weight)
        lazy = [isinstance(layer.weight, Deferred) for layer in layers]
        view = layers[5].weight.data[1]
        nn.init.orthogonal_(layers[5].weight)
        view *= 2
        nn.init.trunc_normal_(layers[6].weight, std=1.5)
        layers[7].weight = nn.Parameter(layers[8].weight.detach())
        layers[8].double()
        return layers, lazy, torch.rand(1)

    expected, _, next_draw = build()
    with deferring(Draws.AS_USUAL):
        layers, lazy, draw = build()
    assert all(lazy)
    assert draw == next_draw
    layers[0](torch.ones(128)).sum().backward()
    assert layers[0].weight.grad is not None
    assert_identical(
        {k: v.clone() for k, v in layers.state_dict().items()}, dict(expected.state_dict())
    )


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_meta_model_is_random_and_the_same_at_every_layout():
    config = tiny_config("llama", tie_word_embeddings=True, **WIDE)

    def scenario(run):
        torch.manual_seed(run.rank)
        model = CausalLM(net=on_meta(config))
        run.fit(model, tokens(), limit_train_batches=0)
        assert model.net.lm_head.weight is model.net.model.embed_tokens.weight
        return weights_of(model), model.net.model.rotary_emb.inv_freq.cpu()

    weights, rotary = launch("2x2", scenario)[3]
    for layout, engine in (("1x1", "fsdp2"), ("3x1", "zero3")):
        assert_identical(
            launch(layout, scenario, defaults={"engine": engine})[0], (weights, rotary)
        )
    assert_identical(rotary, AutoModelForCausalLM.from_config(config).model.rotary_emb.inv_freq)
    matrices = [w for name, w in weights.items() if "proj" in name]
    assert all(0.019 < w.std() < 0.021 and len(w.unique(dim=0)) == len(w) for w in matrices)
    assert len({w[0, 0].item() for w in matrices}) == len(matrices)


def test_meta_buffer_that_nothing_sets_is_refused():
    def scenario(run):
        with torch.device("meta"):
            net = Net()
        run.fit(Language(net=net), tokens())

    assert_refused("1x2", scenario, "net.positions is on the meta device", "configure_model")


def test_init_module_keeps_buffers_that_meta_would_lose():
    def scenario(run):
        with run.trainer().init_module(empty_init=bool(run.layout)):
            model = Language()
        return run.fit(model, tokens(12))

    assert_matches_reference("2x1", scenario)


def streamed(folder):
    net = on_meta(AutoConfig.from_pretrained(folder))
    load_safetensors(net, folder)
    return net


def test_safetensors_stream_into_the_shards():
    net = tiny("llama", tie_word_embeddings=True, **WIDE).net
    net.bfloat16().save_pretrained("my model", max_shard_size="100KB")

    def scenario(run):
        plain = partial(AutoModelForCausalLM.from_pretrained, "my model", dtype=torch.float32)
        with torch.device("meta"):
            config = AutoConfig.from_pretrained("my model")
            lazy = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        load_safetensors(lazy, "my model")
        return run.fit(CausalLM(net=lazy) if run.layout else BuiltLate(plain), tokens(24))

    assert_matches_reference("2x2", scenario)


def test_bad_safetensors_change_nothing():
    layer = nn.Linear(2, 2)
    before = copy.deepcopy(layer.state_dict())
    save_file({"weight": torch.ones(2, 2)}, "part.safetensors")
    save_file({"weight": torch.ones(2, 2), "bias": torch.ones(3)}, "wrong.safetensors")
    for path, message in (
        ("part.safetensors", "lacks bias.*strict=False"),
        ("wrong.safetensors", r"bias has the shape \(2,\), and \(3,\)"),
        (".", "both hold weight"),
        ("nowhere", "no .safetensors file"),
        (__file__, "is not safetensors"),
    ):
        with pytest.raises((RuntimeError, OSError), match=message):
            load_safetensors(layer, path)
    assert_identical(layer.state_dict(), before)
    load_safetensors(layer, "part.safetensors", strict=False)
    assert_identical(layer(torch.ones(2)), 2 + before["bias"])


LARGE = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "head_dim": 192}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("meta", "fsdp2"),
        ("configure_model", "zero3"),
        pytest.param("safetensors", "zero3", marks=pytest.mark.slow),
    ],
    indirect=["engine"],
)
def test_model_that_one_process_cannot_train(source, engine):
    config = tiny_config("llama", **LARGE)
    shapes = on_meta(config)
    total, block = (sum(p.nbytes for p in m.parameters()) for m in (shapes, shapes.model.layers[0]))
    build = {
        "meta": partial(on_meta, config),
        "configure_model": partial(AutoModelForCausalLM.from_config, config),
        "safetensors": partial(streamed, "large"),
    }[source]
    if source == "safetensors":
        launch(None, lambda _: AutoModelForCausalLM.from_config(config).save_pretrained("large"))

    class Measured(BuiltLate):
        def setup(self, stage):
            self.memory = PeakMemory("cpu")
            self.memory.reset()
            # With AdamW, the state is four times the weights.
            cap = status_bytes("VmData") + 2 * total
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

        def on_fit_start(self):
            self.peak = self.memory.read()

    def scenario(run):
        model = Measured(build, optimizer=adamw)
        run.trainer().fit(model, run.loader(tokens(8), global_batch=4))
        return model.peak

    (alone,) = outcomes("1x1", scenario, accelerator="cpu")
    assert isinstance(alone, Failure)
    assert "allocate memory" in alone.message
    peak = max(launch("2x2", scenario, accelerator="cpu"))
    print(f"weights {total / 1e6:.0f} MB, block {block / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB")
    assert peak <= total / 4 + 2 * block
