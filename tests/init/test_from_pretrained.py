"""`from_pretrained` leaves large weights in their files until they are sharded."""

import os
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.memory import PeakMemory, status_bytes
from lightning_sharded.init.deferred import Deferred, Draws
from lightning_sharded.init.from_pretrained import deferring_with_pretrained
from tests.families import BuiltLate, CausalLM, tiny, tiny_config, with_lora
from tests.harness import assert_identical, assert_matches_reference, launch, reference, warnings_of
from tests.models import tokens

WIDE = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 131, "head_dim": 32}
FOLDER = "my model"
load = partial(AutoModelForCausalLM.from_pretrained, FOLDER, dtype=torch.float32)


def in_four_bits():
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    return load(quantization_config=config, device_map="cpu")


def in_eight_bits():
    return load(quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")


def plain_state(net):
    return {name: value.clone() for name, value in net.state_dict().items()}


LOADS = {
    "cast": ("llama", load),
    "stacked": ("mixtral", load),
    "new head": (
        "llama",
        partial(transformers.AutoModelForSequenceClassification.from_pretrained, FOLDER),
    ),
    "packed and transposed": ("gpt2", in_four_bits),
}


@pytest.mark.parametrize("case", LOADS)
def test_weights_are_deferred_and_right_even_if_the_files_go(case):
    family, build = LOADS[case]
    net = tiny(family, tie_word_embeddings=True, **WIDE).net
    net.bfloat16().save_pretrained(FOLDER, max_shard_size="300KB")
    torch.manual_seed(0)
    expected = plain_state(build())
    environment = dict(os.environ)
    torch.manual_seed(0)
    with deferring_with_pretrained(Draws.AS_USUAL):
        net = build()
    assert dict(os.environ) == environment
    shutil.rmtree(FOLDER)
    large = [p for p in net.parameters() if p.numel() >= 2**14]
    assert len(large) > 4
    assert all(isinstance(parameter, Deferred) for parameter in large)
    assert_identical(plain_state(net), expected)


@pytest.mark.parametrize("change", [None, "a pickled file", "a rename in transformers"])
def test_model_that_is_loaded_whole_gets_a_warning(change, monkeypatch):
    net = tiny("llama", **WIDE).net
    net.save_pretrained(FOLDER)
    if change == "a pickled file":
        os.remove(f"{FOLDER}/model.safetensors")
        torch.save(net.state_dict(), f"{FOLDER}/pytorch_model.bin")
    elif change is not None:
        function = transformers.core_model_loading._materialize_copy
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="renamed"))

    def build():
        with deferring_with_pretrained(Draws.AS_USUAL):
            load()

    is_told = any("whole model on each rank" in message for message in warnings_of(build))
    assert is_told == (change is not None)


def test_what_is_not_deferred_is_loaded_as_usual():
    net = tiny("llama", **WIDE).net
    net.save_pretrained(FOLDER)
    in_four_bits().save_pretrained("packed")

    def edited():
        state = load_file(f"{FOLDER}/model.safetensors")
        state["lm_head.weight"].mul_(2)
        return type(net).from_pretrained(None, config=net.config, state_dict=state)

    packed = partial(AutoModelForCausalLM.from_pretrained, "packed", device_map="cpu")
    for build in (edited, in_eight_bits, packed):
        with deferring_with_pretrained(Draws.AS_USUAL):
            found = build()
        assert_identical(plain_state(found), plain_state(build()))


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_init_module_and_later_writes():
    tiny("llama", **WIDE).net.bfloat16().save_pretrained(FOLDER)

    def scenario(run):
        with run.trainer().init_module(empty_init=True) if run.layout else torch.device("cpu"):
            model = CausalLM(net=load())
        head, layer = model.net.lm_head, model.net.model.layers[0]
        head.weight.data.mul_(2)
        layer.mlp.up_proj.weight = torch.nn.Parameter(layer.mlp.up_proj.weight.data)
        layer.register_buffer("first", layer.mlp.down_proj.weight.detach()[:2].clone())
        layer.self_attn.load_state_dict(layer.self_attn.state_dict(), assign=True)
        return run.fit(model, tokens(24))

    assert_matches_reference("2x2", scenario)


def test_rank_zeros_file_wins():
    for rank in range(3):
        tiny("llama", **WIDE).net.save_pretrained(str(rank))

    def scenario(run):
        build = partial(AutoModelForCausalLM.from_pretrained, str(run.rank))
        return run.fit(BuiltLate(build), tokens(12))

    assert_matches_reference("3x1", scenario)


def size_and_peak(build, layers, width):
    """The model's number of weights, and the most that a rank's memory grows at 2x2."""

    def save(_):
        sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "head_dim": width // 4}
        config = tiny_config("llama", num_hidden_layers=layers, **sizes)
        net = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        net.save_pretrained(FOLDER)
        return net.num_parameters()

    class Measured(BuiltLate):
        def setup(self, stage):
            PeakMemory("cpu").reset()
            self.before = status_bytes("VmRSS")

        def on_fit_start(self):
            self.peak = status_bytes("VmHWM") - self.before

    def scenario(run):
        model = Measured(build)
        run.fit(model, tokens(4), limit_train_batches=0)
        return model.peak

    weights = reference(save, accelerator="cpu")
    peak = max(launch("2x2", scenario, accelerator="cpu"))
    print(f"{weights / 1e6:.0f}M weights, peak {peak / 1e6:.0f} MB")
    return weights, peak


@pytest.mark.extended
def test_no_rank_holds_half_of_the_model():
    weights, peak = size_and_peak(load, layers=24, width=768)
    assert peak < 4 * weights / 2


@pytest.mark.slow
def test_no_rank_holds_half_of_the_packed_weights():
    """At this size the fixed costs are larger than the model, so two sizes are compared."""

    def qlora():
        return with_lora(CausalLM(net=in_four_bits())).net

    (few, low), (many, high) = (size_and_peak(qlora, n, width=1536) for n in (2, 8))
    assert high - low < 0.5 * (many - few) / 2
