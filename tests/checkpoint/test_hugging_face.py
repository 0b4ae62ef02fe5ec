"""`export --format hf` writes what `save_pretrained` writes, and `load_safetensors` reads it."""

import importlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.memory import PeakMemory
from lightning_sharded import load_full_checkpoint, load_safetensors
from tests.families import CausalLM, masked_lm, mixture, t5, tiny, tiny_config, vit, with_lora
from tests.harness import assert_close, assert_identical, command, in_tiers, launch, reference
from tests.models import Language, tokens


def saved_after_a_step(make, layout="2x1"):
    """A plain model with the weights of "last.ckpt"."""

    def scenario(run):
        run.fit(make(), tokens(12))
        run.last_trainer.save_checkpoint("last.ckpt")

    launch(layout, scenario)
    model = make()
    model.load_state_dict(load_full_checkpoint("last.ckpt")["state_dict"])
    return model.eval()


def export(*options, out="out"):
    command("export", "last.ckpt", out, "--format", "HF", *options)


def tensors_in(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def with_notes_of_0_4_0():
    """Make "last.ckpt" one that notes only what that release did."""
    checkpoint = load_full_checkpoint("last.ckpt")
    for description in checkpoint["sharded2d"]["hugging_face"]["models"].values():
        del description["fp32_modules"], description["buffers"]
        if description["adapters"]:
            del description["adapters"]["layers"], description["adapters"]["trainable"]
    Path("last.ckpt").unlink()
    torch.save(checkpoint, "last.ckpt")


def with_tokenizer():
    model = tiny("gpt2")
    words = Tokenizer(models.WordLevel({"?": 0, "héllo": 1}, unk_token="?"))
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model.net.generation_config.max_new_tokens = 7
    return model


MODELS = {
    "mixtral": lambda: tiny("mixtral", num_local_experts=12),
    "gpt2": with_tokenizer,
    "vit": vit,
    "qwen3_moe": lambda: tiny(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    ),
    "bert": lambda: masked_lm("bert"),
    "gpt_neox": lambda: tiny("gpt_neox"),
}


@pytest.mark.parametrize("family", in_tiers(MODELS, quick=2, in_ci=3))
def test_folder_is_that_of_save_pretrained(family):
    net = saved_after_a_step(MODELS[family]).net
    net.save_pretrained("theirs")
    export("--shard-size", "20kB")
    assert_identical(tensors_in("out"), tensors_in("theirs"))
    files = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 1
    for config in Path("theirs").glob("*config.json"):
        assert json.loads(Path("out", config.name).read_text()) == json.loads(config.read_text())
    assert_identical(type(net).from_pretrained("out").state_dict(), net.state_dict())
    with torch.device("meta"):
        empty = type(net)(net.config)
    load_safetensors(empty, "out")
    assert_identical({k: v.clone() for k, v in empty.state_dict().items()}, net.state_dict())
    if family == "gpt2":
        assert AutoTokenizer.from_pretrained("out").encode("héllo") == [1]


def test_model_from_a_folder_keeps_its_names_and_takes_another_dtype():
    tiny("mixtral").net.save_pretrained("source", save_original_format=False)
    saved_after_a_step(lambda: CausalLM(net=AutoModelForCausalLM.from_pretrained("source")))
    Path("out").mkdir()
    export("--dtype", "bfloat16")
    assert tensors_in("out").keys() == tensors_in("source").keys()
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16


class WithExactNorms(transformers.LlamaForCausalLM):
    _keep_in_fp32_modules_strict = ("layers.*.input_layernorm",)


KEPT_IN_FP32 = {
    "a router's bias": (lambda: mixture("deepseek_v3"), "bfloat16"),
    "a subclass's modules": (
        lambda: CausalLM(net=WithExactNorms(tiny_config("llama"))),
        "bfloat16",
    ),
    "modules in fp16 alone": (t5, "float16"),
    "weights made in fp32": (lambda: tiny("olmo_hybrid"), "bfloat16"),
}


def with_noise(model):
    """Ones and zeros would outlast any rounding."""
    for tensor in model.state_dict().values():
        tensor += 0.01 * torch.randn_like(tensor)
    return model


@pytest.mark.parametrize("kept", KEPT_IN_FP32)
def test_dtype_gives_what_from_pretrained_gives(kept):
    make, dtype = KEPT_IN_FP32[kept]
    kind = type(saved_after_a_step(lambda: with_noise(make()), "1x1").net)
    export(out="exact")
    expected = kind.from_pretrained("exact", dtype=dtype).state_dict()
    assert {value.dtype for value in expected.values()} == {torch.float32, getattr(torch, dtype)}
    export("--dtype", dtype)
    assert_identical(kind.from_pretrained("out").state_dict(), expected)
    command("export", "last.ckpt", "net.safetensors", "--prefix", "net", "--dtype", dtype)
    assert_identical(load_file("net.safetensors"), expected)


def test_dtype_with_adapters_and_in_a_checkpoint_of_the_release_before():
    def make():
        return with_lora(with_noise(t5()), target_modules=["wi"], modules_to_save=["wo"])

    saved_after_a_step(make, "1x1")
    with_notes_of_0_4_0()
    export("--merge", out="exact")
    export("--merge", "--dtype", "float16")
    load = transformers.T5ForConditionalGeneration.from_pretrained
    assert_identical(load("out").state_dict(), load("exact", dtype="float16").state_dict())
    export("--dtype", "float16", out="adapter")
    dtypes = {(name.split(".")[-2], value.dtype) for name, value in tensors_in("adapter").items()}
    assert dtypes == {("lora_A", torch.float16), ("lora_B", torch.float16), ("wo", torch.float32)}


def test_export_says_that_it_has_no_tokenizer_and_gives_all_files_one_mode(capsys):
    saved_after_a_step(lambda: tiny("gpt2"))
    export()
    assert "has no tokenizer" in capsys.readouterr().out
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1


def with_peft(config):
    return CausalLM(net=get_peft_model(tiny("llama").net, config))


ADAPTED = {
    "lora": lambda: with_lora(tiny("gpt2"), target_modules=["c_attn"], modules_to_save=["ln_f"]),
    "tied head": lambda: with_lora(tiny("gpt2"), target_modules=["lm_head"]),
    "dora": lambda: with_lora(tiny("llama"), use_dora=True, use_rslora=True),
    "ia3": lambda: with_peft(IA3Config(init_ia3_weights=False)),
}


@pytest.mark.parametrize("method", in_tiers(ADAPTED, quick=1, in_ci=2))
def test_adapter_alone_and_merged(method):
    net = saved_after_a_step(ADAPTED[method]).net
    net.save_pretrained("theirs")
    export()
    assert_identical(tensors_in("out"), tensors_in("theirs"))
    export("--merge", out="merged")
    with torch.no_grad():
        expected = net(tokens(2)).logits
        assert_close(AutoModelForCausalLM.from_pretrained("merged")(tokens(2)).logits, expected)
        assert_close(PeftModel.from_pretrained(net.unload(), "out")(tokens(2)).logits, expected)


@pytest.mark.extended
def test_learned_prefix():
    config = PrefixTuningConfig(
        num_virtual_tokens=3, task_type="CAUSAL_LM", prefix_projection=True, encoder_hidden_size=8
    )
    saved_after_a_step(lambda: with_peft(config), "1x1").net.save_pretrained("theirs")
    export()
    assert_close(tensors_in("out"), tensors_in("theirs"))


def test_what_cannot_be_exported_is_named_and_leaves_nothing():
    def two_models():
        model = tiny("llama")
        model.teacher = tiny("gpt2").net
        return model

    saved_after_a_step(two_models, "1x1")
    Path("full").mkdir()
    Path("full/notes.txt").touch()
    for options, out, message in (
        ((), "out", "--prefix: net or teacher"),
        (("--prefix", "net", "--merge"), "out", "no adapters"),
        (("--prefix", "net", "--shard-size", "big"), "out", "not a number of bytes"),
        (("--prefix", "net"), "full", "there already"),
    ):
        with pytest.raises(SystemExit, match=message):
            export(*options, out=out)
    export("--prefix", "teacher", out="teacher")
    assert json.loads(Path("teacher/config.json").read_text())["model_type"] == "gpt2"
    saved_after_a_step(Language, "1x1")
    with pytest.raises(SystemExit, match="has no such model"):
        export()
    assert {path.name for path in Path().iterdir()} == {"last.ckpt", "full", "teacher"}


@pytest.mark.extended
def test_export_holds_about_one_shard():
    def save(run):
        config = tiny_config("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
        trainer = run.trainer(limit_val_batches=1)
        trainer.validate(
            CausalLM(net=AutoModelForCausalLM.from_config(config)), run.loader(tokens(12))
        )
        trainer.save_checkpoint("last.ckpt")

    def measure(_):
        PeakMemory("cpu")  # From now on, freed tensors leave no holes in the heap to be reused.
        export("--shard-size", "60MB", out="warm-up")
        memory = PeakMemory("cpu")
        memory.reset()
        export("--shard-size", "60MB")
        return memory.read()

    launch("1x1", save)
    peak = reference(measure)
    assert sum(file.stat().st_size for file in Path("out").iterdir()) > 300e6
    assert peak < 1.75 * 60e6


class WithValueHead(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = nn.Linear(config.hidden_size, 1)


def test_export_of_lora_with_a_head_that_a_subclass_adds_is_refused():
    def make():
        config = LoraConfig(
            r=3, target_modules=["q_proj"], modules_to_save=["value"], init_lora_weights=False
        )
        return CausalLM(net=get_peft_model(WithValueHead(tiny_config("llama")), config))

    saved_after_a_step(make, "1x1")
    for options in ((), ("--merge",)):
        with pytest.raises(SystemExit, match="your own class adds"):
            export(*options)


def test_dtype_leaves_packed_weights_and_their_scales():
    def scenario(run):
        tiny("llama", hidden_size=64).net.save_pretrained("base")
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_storage="float32"
        )
        net = AutoModelForCausalLM.from_pretrained("base", quantization_config=config)
        trainer = run.trainer()
        trainer.validate(CausalLM(net=net), run.loader(tokens(12)))
        trainer.save_checkpoint("last.ckpt")

    launch("1x1", scenario)
    export(out="exact")
    export("--dtype", "bfloat16")
    exact, half = tensors_in("exact"), tensors_in("out")
    packed = [name for name in exact if "_proj." in name]
    assert any("absmax" in name for name in packed)
    assert_identical([half[name] for name in packed], [exact[name] for name in packed])
    assert half["model.norm.weight"].dtype == torch.bfloat16


CUSTOM = """
import torch
import transformers
from torch import nn

class ToyConfig(transformers.PretrainedConfig):
    model_type = "toy"

class Toy(transformers.PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.head = nn.Embedding(37, 8), nn.Linear(8, 37)
        self.gain = nn.Parameter(torch.rand(8, dtype=torch.float32))
        self.register_buffer("mix", torch.rand(8, 8, dtype=torch.float32))
        self.post_init()

    def forward(self, ids):
        return self.head(self.gain * self.embed(ids) @ self.mix)

ToyConfig.register_for_auto_class()
Toy.register_for_auto_class("AutoModel")
"""


def test_export_of_a_model_with_custom_code(monkeypatch, tmp_path):
    """`trust_remote_code=True` registers a model in this way. Its folder needs the code."""
    Path("modeling_toy.py").write_text(CUSTOM)
    monkeypatch.syspath_prepend(tmp_path)
    toy = importlib.import_module("modeling_toy")
    net = saved_after_a_step(lambda: Language(net=toy.Toy(toy.ToyConfig())), "1x1").net
    net.save_pretrained("theirs")
    export()
    ours, theirs = (json.loads(Path(f, "config.json").read_text()) for f in ("out", "theirs"))
    assert Path("out/modeling_toy.py").exists() and ours["auto_map"] == theirs["auto_map"]
    export("--dtype", "bfloat16", out="half")
    expected = toy.Toy.from_pretrained("out", dtype="bfloat16").state_dict()
    assert_identical(toy.Toy.from_pretrained("half").state_dict(), expected)
    assert tensors_in("half")["head.weight"].dtype == torch.bfloat16
