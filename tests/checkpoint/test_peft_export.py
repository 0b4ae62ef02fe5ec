"""For each of PEFT's methods, the exported adapter and the merged model give the trained logits."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks.memory import PeakMemory
from tests.checkpoint.test_hugging_face import (
    export,
    saved_after_a_step,
    tensors_in,
    with_notes_of_0_4_0,
)
from tests.families import CausalLM, mixture, t5, tiny, vit, waves, with_lora
from tests.harness import assert_close, assert_identical, in_tiers, launch, reference, whole
from tests.models import tokens

QV = ["q_proj", "v_proj"]
WIDE = ["q_proj", "v_proj", "down_proj"]  # square, narrowing and from another width
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
NO_PROMPT = "A learned prompt has no weights to merge"
PEFT_REFUSES = "PEFT cannot merge the adapter into"
BY_INPUT = "weighs its adapters anew for each input"
DIFFERS = "does not compute what it did with the adapter"


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    return transformers.ResNetForImageClassification(config)


def siglip():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(
        num_hidden_layers=1, image_size=8, patch_size=4, **sizes
    )
    return transformers.SiglipVisionModel(config)


BASES = {
    "llama": lambda: tiny("llama").net,
    "biased": lambda: tiny("llama", attention_bias=True, mlp_bias=True).net,
    "uncached": lambda: tiny("llama", use_cache=False).net,
    "tied": lambda: tiny("llama", tie_word_embeddings=True).net,
    "gemma": lambda: tiny("gemma").net,  # tied, with a scaled embedding
    "gpt2": lambda: tiny("gpt2").net,  # tied, with Conv1D
    "mixtral": lambda: mixture("mixtral").net,
    "classifier": lambda: transformers.LlamaForSequenceClassification(tiny("llama").net.config),
    "t5": lambda: t5().net,
    "vit": lambda: vit().net,
    "resnet": resnet,
    "siglip": siglip,  # with nn.MultiheadAttention
}


@dataclass
class Case:
    """
    Args:
        config: Makes the adapter's config, or a dict of them by name.
        before, prune: Change the PeftModel before training, and as its last step.
        after: Changes which adapters it applies, or how, between training and the save.
        no_merge, no_adapter: The words with which that export is refused.
    """

    config: Callable
    base: str = "llama"
    before: Callable = lambda net: None
    prune: Callable = lambda net: None
    after: Callable = lambda net: None
    no_merge: str | None = None
    no_adapter: str | None = None
    wrap: Callable = get_peft_model
    inputs: dict = field(default_factory=dict)

    def configs(self):
        config = self.config()
        return config if isinstance(config, dict) else {"default": config}


def method(name, targets=WIDE, case=None, **options):
    options |= {"target_modules": targets} if targets else {}
    return Case(lambda: getattr(peft, f"{name}Config")(**options), **case or {})


def lora(targets=WIDE, case=None, **options):
    return method("Lora", targets, case, **{"r": 3} | options)


def prompt(name, case=None, **options):
    return method(name, None, {"no_merge": NO_PROMPT} | (case or {}), **PROMPT | options)


def two(first=None, second=None, **case):
    """Two adapters, which share a layer. Both are trained."""

    def configs():
        return {
            "default": first() if first else LoraConfig(r=3, target_modules=QV),
            "other": second() if second else LoraConfig(r=2, target_modules=["q_proj", "up_proj"]),
        }

    return Case(configs, **case)


def on(base, **case):
    return {"base": base, **case}


def merged(base="llama", **case):
    return on(base, after=lambda net: net.merge_adapter(), **case)


def activate(*names):
    return lambda net: net.base_model.set_adapter(list(names))


def in_turn(*actions):
    return lambda net: [action(net) for action in actions]


def disable(net):
    net.base_model.disable_adapter_layers()


def halve_scale(net):
    for layer in net.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 0.5)


def unfreeze_norms(net):
    for name, parameter in net.named_parameters():
        if "norm" in name:
            parameter.requires_grad_(True)


def untie(net):
    for parameter in net.parameters():
        parameter.data = parameter.data.clone()


def prune_ranks(net):
    """As AdaLoRA's last `update_and_allocate` does."""
    pattern = {}
    for name, parameter in net.base_model.model.named_parameters():
        if "lora_E" in name:
            parameter.data[1] = 0
            pattern[name] = [True, False, True, True]
    net.peft_config["default"].rank_pattern = pattern


def by_transformers(base, config, name):
    base.add_adapter(config, name)
    return base


def injected(base, config, name):
    return peft.inject_adapter_in_model(config, base, name)


def mixed(base, config, name):
    return get_peft_model(base, config, name, mixed=True)


def x_lora():
    for name in "01":
        config = LoraConfig(r=2, target_modules=QV, init_lora_weights=False)
        get_peft_model(BASES["llama"](), config).save_pretrained(f"expert{name}")
    experts = {name: f"expert{name}" for name in "01"}
    return peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, xlora_size=8, adapters=experts)


def own_mask():
    config = peft.ShiraConfig(r=2, target_modules=QV)
    random_mask = config.mask_fn
    config.mask_fn = lambda layer, r, **_: random_mask(layer, r, random_seed=5)
    return config


EMBEDDINGS = ["embed_tokens", "lm_head", "q_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADALORA = {"init_r": 4, "target_r": 2, "total_step": 9}
VBLORA = {"r": 2, "num_vectors": 6, "vector_length": 8}
CPT = {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]}
TASKS = {"inputs": {"task_ids": 0}}
CASES = {
    # `make test` runs these: one for each way in which a layer holds more than its state_dict.
    "oft": method("OFT", oft_block_size=8),
    "lora, merged": lora(case=merged()),
    "psoft": method("Psoft", r=4),
    "vera": method("Vera", r=4),
    "lora on embeddings, merged": lora(EMBEDDINGS, merged()),
    "lora with trainable tokens, tied": lora(QV, on("gemma"), trainable_token_indices=[3, 7, 11]),
    "lora with unfrozen norms": lora(case={"before": unfreeze_norms}),
    "lora, rescaled": lora(case={"after": halve_scale, "no_adapter": "as by set_scale"}),
    "two, one merged": two(
        after=in_turn(activate("default", "other"), lambda net: net.merge_adapter(["other"]))
    ),
    "alora": lora(
        case={"no_merge": PEFT_REFUSES}, task_type="CAUSAL_LM", alora_invocation_tokens=[3]
    ),
    "shira with its own mask": Case(own_mask, no_merge="in no state_dict", no_adapter="lacks some"),
    # The rest of CI runs these.
    "boft": method("BOFT", boft_block_size=4, boft_n_butterfly_factor=2),
    "adalora, pruned": method("AdaLora", case={"prune": prune_ranks}, **ADALORA),
    "ln tuning, merged": method("LNTuning", ["input_layernorm", "norm"], merged()),
    "lora on experts": lora(QV, on("mixtral"), target_parameters=EXPERTS),
    "lora, disabled": lora(case={"after": disable}, modules_to_save=["norm"]),
    "lora, injected": lora(case={"wrap": injected}),
    "lora with replicated layers": lora(layer_replication=[(0, 2), (1, 2)]),
    "lora on t5's head": lora(["q", "lm_head"], on("t5")),
    "lora on resnet": lora(["convolution"], on("resnet"), modules_to_save=["classifier"]),
    "p-tuning": prompt("PromptEncoder", encoder_hidden_size=8, encoder_dropout=0.5),
    "adaption prompt": method(
        "AdaptionPrompt",
        None,
        {"no_merge": NO_PROMPT},
        adapter_len=3,
        adapter_layers=1,
        task_type="CAUSAL_LM",
    ),
    "two methods": two(
        second=lambda: peft.LoHaConfig(r=2, target_modules=["q_proj", "up_proj"]),
        wrap=mixed,
        after=activate("default", "other"),
        no_adapter="mixed methods",
    ),
    "vblora, top k": method("VBLoRA", save_only_topk_weights=True, **VBLORA),
    "two doras": two(
        *[lambda: LoraConfig(r=2, target_modules=QV, use_dora=True)] * 2,
        after=activate("default", "other"),
    ),
    # Every other method.
    "lora": lora(),
    "adalora": method("AdaLora", **ADALORA),
    "adamss": method("Adamss", r=4, num_subspaces=2),
    "beft": method("Beft", case=on("biased")),
    "c3a": method("C3A", block_size=8),
    "cartridge": prompt("Cartridge"),
    "cpt": method("CPT", None, {"no_merge": NO_PROMPT}, task_type="CAUSAL_LM", **CPT),
    "deft": method("Deft", r=3),
    "delora": method("Delora", r=3),
    "fourierft": method("FourierFT", n_frequency=20, scaling=20.0),
    "frod": method("Frod", sparse_rate=0.1, progressbar=False),
    "glora": method("Glora", case=on("biased"), r=3),
    "gralora": method("Gralora", r=4, alpha=4),
    "hira": method("Hira", r=3),
    "hra": method("HRA", r=4),
    "ia3": method("IA3", case=on("biased"), feedforward_modules=["down_proj"]),
    "lily": method("Lily", case={"no_merge": PEFT_REFUSES}, r=3, stride_A=2),
    "ln tuning": method("LNTuning", ["input_layernorm", "norm"]),
    "loha": method("LoHa", r=3),
    "lokr": method("LoKr", r=2),
    "miss": method("Miss", r=4),
    "multitask prompt": prompt("MultitaskPromptTuning", TASKS, num_tasks=2),
    "osf": method("OSF", effective_rank=4),
    "paca": method("Paca", r=3),
    "peanut": method("Peanut", r=3),
    "poly": method(
        "Poly", case=TASKS | {"no_merge": BY_INPUT}, r=2, n_tasks=2, task_type="CAUSAL_LM"
    ),
    "prefix": prompt("PrefixTuning"),
    "prompt": prompt("PromptTuning"),
    "pvera": method("Pvera", r=4),
    "randlora": method("RandLora", r=4, randlora_alpha=8),
    "road": method("Road", group_size=8),
    "shadow": method("Shadow", None, {"no_merge": PEFT_REFUSES}, task_type="CAUSAL_LM", r=2),
    "shira": method("Shira", r=2),
    "supertuning": method("Supertuning", sparsity=0.8),
    "tinylora": method("TinyLora", u=4, weight_tying=0.5),
    "trainable tokens": method("TrainableTokens", ["embed_tokens"], token_indices=[3, 7, 11]),
    "unilora": method("UniLora", theta_d_length=32),
    "vblora": method("VBLoRA", **VBLORA),
    "waveft": method("WaveFT", n_frequency=20, scaling=2.0),
    "x-lora": Case(x_lora, "uncached", no_merge=BY_INPUT),
    # Variants of LoRA.
    "dora": lora(use_dora=True),
    "dora, merged": lora(case=merged(), use_dora=True),
    "dora on conv1d": lora(["c_attn", "c_proj"], on("gpt2"), use_dora=True),
    "dora on embeddings": lora(EMBEDDINGS, use_dora=True),
    "rslora with patterns": lora(
        use_rslora=True, rank_pattern={"v_proj": 5}, alpha_pattern={"layers.1.mlp.down_proj": 2}
    ),
    "lora bias": lora(case=on("biased"), lora_bias=True),
    "lora bias, none in the base": lora(case={"no_merge": PEFT_REFUSES}, lora_bias=True),
    "lora bias and all biases, merged": lora(case=merged("biased"), lora_bias=True, bias="all"),
    "lora with its layers' biases": lora(case=on("biased"), bias="lora_only"),
    "lora with dropout on all linear layers": lora("all-linear", lora_dropout=0.5),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "mica": lora(init_lora_weights="mica"),
    "orthogonal lora": lora(r=4, init_lora_weights="orthogonal"),
    "kasa": lora(kasa_config={}),
    "velora": lora(velora_config={"num_groups": 4}),
    "monteclora": lora(monteclora_config={}),
    "bd-lora": Case(
        lambda: LoraConfig(
            r=4,
            target_modules=QV,
            use_bdlora=peft.BdLoraConfig(
                target_modules_bd_a=["q_proj"], target_modules_bd_b=["v_proj"], nblocks=2
            ),
        )
    ),
    "lora on embeddings": lora(EMBEDDINGS),
    "lora on a tied embedding": lora(["embed_tokens"], on("gemma")),
    "lora on a tied embedding, merged": lora(["wte"], merged("gpt2")),
    "lora on a tied pair": lora(EMBEDDINGS, on("tied")),
    "lora kept tied": lora(["embed_tokens"], on("tied"), ensure_weight_tying=True),
    "lora kept tied, but trained apart": lora(
        ["embed_tokens"],
        on("tied", before=untie, no_adapter="trained apart"),
        ensure_weight_tying=True,
    ),
    "lora on t5's embedding": lora(["q", "shared"], on("t5")),
    "lora on attention": lora(["attention"], on("siglip")),
    "lora on attention, merged": lora(["attention"], merged("siglip")),
    "lora on a convolution": lora(["projection"], on("vit"), modules_to_save=["classifier"]),
    "lora on a parameter, merged": lora(QV, merged("mixtral"), target_parameters=EXPERTS),
    "lora for a classifier": lora(case=on("classifier"), task_type="SEQ_CLS"),
    "lora with a saved head, tied": lora(case=on("tied"), modules_to_save=["lm_head"]),
    "lora with a saved pair, tied": lora(
        case=on("tied"), modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "lora with a saved block, merged": lora(QV, merged(), modules_to_save=["mlp"]),
    "lora with trainable tokens, merged": lora(QV, merged("tied"), trainable_token_indices=[3, 7]),
    "lora by transformers": lora(case={"wrap": by_transformers}),
    "lora, merged and disabled": lora(
        case={"after": in_turn(lambda net: net.merge_adapter(), disable)}
    ),
    "lora, merged and unmerged": lora(
        case={"after": lambda net: (net.merge_adapter(), net.unmerge_adapter())}
    ),
    # Several adapters.
    "two, the first active": two(),
    "two, the second active": two(after=activate("other")),
    "two, both active": two(after=activate("default", "other")),
    "two with saved modules": two(
        lambda: LoraConfig(r=2, target_modules=QV, modules_to_save=["lm_head"]),
        lambda: LoraConfig(r=2, target_modules=QV, modules_to_save=["norm"]),
        after=activate("other"),
    ),
    "two ofts": two(
        *[lambda: peft.OFTConfig(oft_block_size=8, target_modules=QV)] * 2,
        after=activate("default", "other"),
    ),
    # Other methods' options and layers.
    "oft, merged": method("OFT", case=merged(), oft_block_size=8),
    "oft, constrained": method(
        "OFT", case=on("biased"), oft_block_size=8, coft=True, eps=0.1, block_share=True
    ),
    "oft on embeddings": method("OFT", ["embed_tokens"], on("gemma"), oft_block_size=8),
    "boft with biases": method("BOFT", case=on("biased"), boft_block_size=4),
    "hra with biases": method("HRA", case=on("biased"), r=4, apply_GS=True),
    "road with biases": method("Road", case=on("biased"), group_size=8, variant="road_4"),
    "beft, no bias in the base": method("Beft", case={"no_merge": "has no bias"}),
    "glora, no bias in the base": method("Glora", r=3),
    "miss, bat": method("Miss", r=4, init_weights="bat"),
    "ia3 on conv1d, merged": method("IA3", None, merged("gpt2")),
    "loha on a convolution": method(
        "LoHa", ["projection"], on("vit"), r=2, alpha=2000, use_effective_conv2d=True
    ),
    "lokr on a convolution": method("LoKr", ["projection"], on("vit"), r=2),
    "psoft, merged": method("Psoft", case=merged(), r=4),
    "vera on conv1d, by its seed": method(
        "Vera", ["c_attn"], on("gpt2"), r=4, save_projection=False
    ),
    "randlora by its seed": method("RandLora", r=4, randlora_alpha=8, save_projection=False),
    "supertuning by magnitude": method("Supertuning", sparsity=0.8, save_precomputed_indices=False),
    "trainable tokens, tied": method(
        "TrainableTokens", ["embed_tokens"], on("tied"), token_indices=[3, 7]
    ),
    "prompt for a classifier": prompt("PromptTuning", on("classifier"), task_type="SEQ_CLS"),
}


def outputs(net, case, batch):
    if case.base in ("vit", "resnet", "siglip"):
        result = net(pixel_values=waves(batch, 3, 8, 8))
        return result.pooler_output if case.base == "siglip" else result.logits
    inputs = {key: torch.full((len(batch),), value) for key, value in case.inputs.items()}
    inputs |= {"decoder_input_ids": batch} if case.base == "t5" else {}
    return net(input_ids=batch, **inputs).logits


@torch.no_grad()
def logits_of(net, case):
    return whole(outputs(net.eval(), case, torch.arange(39).view(3, 13)))


class Tuned(CausalLM):
    def __init__(self, net, case):
        super().__init__(net=net)
        self.case = case

    def loss(self, batch):
        return (outputs(self.net, self.case, batch) - 1).square().mean()


def load_base():
    (name,) = json.loads(Path("base/config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained("base")


def train_and_save(case, layout="1x1", **options):
    """Return the logits of the model that "last.ckpt" holds, from before and after `case.after`."""
    torch.manual_seed(0)
    base = BASES[case.base]()
    for name, parameter in base.named_parameters():
        if name.endswith("bias"):  # A merge that forgets a bias of zero would pass.
            parameter.data.normal_(std=0.1)
    base.save_pretrained("base")

    def scenario(run):
        (first, config), *others = case.configs().items()
        net = case.wrap(load_base(), config, first)
        for name, other in others:
            net.add_adapter(name, other)
        case.before(net)
        for name, parameter in net.named_parameters():
            if parameter.requires_grad or "other" in name.split("."):
                parameter.data += 0.1 * torch.randn_like(parameter)
        run.fit(Tuned(net.train(), case), tokens(12), **options)
        case.prune(net)
        trained = logits_of(net, case)
        case.after(net)
        run.last_trainer.save_checkpoint("last.ckpt")
        return trained, logits_of(net, case)

    trained, as_saved = launch(layout, scenario)[0]
    untrained = logits_of(load_base(), Case(None, case.base))
    assert trained.shape != untrained.shape or (trained - untrained).abs().max() > 1e-3
    return trained, as_saved


def assert_export_refused(words, *options):
    before = set(Path().iterdir())
    with pytest.raises(SystemExit, match=words):
        export(*options, out="refused")
    assert set(Path().iterdir()) == before


def check_adapter(case, trained, as_saved):
    if case.no_adapter:
        assert_export_refused(case.no_adapter)
        return
    export(out="adapter")
    assert not any(".default" in name for name in tensors_in("adapter") if "lora_" in name)
    net = PeftModel.from_pretrained(load_base(), "adapter")
    assert_close(logits_of(net, case), trained)
    if Path("adapter/other").exists():
        net.load_adapter("adapter/other", "other")
        case.after(net)
        assert_close(logits_of(net, case), as_saved)


def check_merged(case, as_saved):
    if case.no_merge:
        assert_export_refused(case.no_merge, "--merge")
        return
    export("--merge", out="merged")
    net, report = type(load_base()).from_pretrained("merged", output_loading_info=True)
    assert not any(report.values()), report
    assert_close(logits_of(net, Case(None, case.base)), as_saved)


@pytest.mark.parametrize("name", in_tiers(CASES, quick=11, in_ci=25))
def test_export_gives_the_trained_logits(name):
    if name == "adamss":
        pytest.importorskip("sklearn")
    trained, as_saved = train_and_save(CASES[name])
    check_adapter(CASES[name], trained, as_saved)
    check_merged(CASES[name], as_saved)


def test_sweep_has_each_method_of_peft():
    """A new release of PEFT fails here until its new methods have a case."""
    made = {case.config for name, case in CASES.items() if name not in ("adamss", "x-lora")}
    kinds = {config.peft_type for make in made for config in Case(make).configs().values()}
    assert set(peft.PeftType) - kinds == {"ADAMSS", "XLORA"}


@pytest.mark.parametrize("name", in_tiers(["oft, merged", "fourierft", "psoft", "vera"], 1, 2))
def test_export_of_a_sharded_run(name):
    trained, as_saved = train_and_save(CASES[name], "2x2")
    check_adapter(CASES[name], trained, as_saved)
    check_merged(CASES[name], as_saved)


@pytest.mark.parametrize("name", ["oft", "two, the second active"])
def test_checkpoint_of_the_release_before(name, caplog):
    trained, as_saved = train_and_save(CASES[name])
    with_notes_of_0_4_0()
    check_adapter(CASES[name], trained, as_saved)
    check_merged(CASES[name], as_saved)
    assert "did not note calls of merge_adapter" in caplog.text


def test_svd_that_may_come_out_otherwise_is_refused():
    """OSF has decomposed the fp32 weights, and the checkpoint has them in bf16."""
    train_and_save(CASES["osf"], precision="bf16-true")
    assert_export_refused("makes other values for it than it did for training", "--merge")
    with_notes_of_0_4_0()
    assert_export_refused("cannot show that they come out the same", "--merge")


def test_export_says_when_its_result_may_surprise(caplog):
    train_and_save(lora(case={"after": disable}, init_lora_weights="pissa_niter_2"))
    export(out="adapter")
    assert "the adapter fits only the changed ones" in caplog.text
    export("--merge", out="merged")
    assert "so this is the base model" in caplog.text


def test_merge_that_changes_the_output_is_refused():
    """This layer samples its update in each call."""
    train_and_save(method("Pvera", r=4, sample_at_inference=True))
    assert_export_refused(DIFFERS, "--merge")


def test_tie_outlasts_a_merge_that_changes_both_alike():
    train_and_save(CASES["lora with trainable tokens, tied"])
    export("--merge")
    net = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert net.lm_head.weight is net.model.embed_tokens.weight
    assert "lm_head.weight" not in tensors_in("out")


def test_merge_into_bf16_weights_rounds_once():
    def make():
        model = tiny("llama")
        model.net.bfloat16()
        return with_lora(model)

    exact = saved_after_a_step(make, "1x1").net.float().merge_and_unload().state_dict()
    export("--merge", "--dtype", "float32", out="exact")
    assert_identical(tensors_in("exact"), exact)
    export("--merge")
    assert_identical(tensors_in("out"), {name: value.bfloat16() for name, value in exact.items()})


class SavesWhatItTrains(CausalLM):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        for name, parameter in self.named_parameters():
            if not parameter.requires_grad:
                del checkpoint["state_dict"][name]


def test_checkpoint_with_no_frozen_weights_gives_the_adapter_alone():
    def scenario(run):
        model = with_lora(SavesWhatItTrains(net=tiny("llama").net), use_dora=True)
        run.fit(model, tokens(12))
        run.last_trainer.save_checkpoint("last.ckpt")
        model.net.save_pretrained("theirs")

    launch("1x1", scenario)
    export()
    assert_identical(tensors_in("out"), tensors_in("theirs"))
    assert_export_refused("so the adapter cannot be merged", "--merge")


def test_model_that_was_unloaded_before_the_save_is_a_plain_one():
    case = lora(case={"after": lambda net: net.merge_and_unload()})
    trained, _ = train_and_save(case)
    export()
    assert_close(logits_of(transformers.AutoModelForCausalLM.from_pretrained("out"), case), trained)


@pytest.mark.extended
def test_merge_holds_about_one_shard():
    def save(run):
        base = tiny("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
        trainer = run.trainer(limit_val_batches=1)
        # DoRA reads each base weight as it is built.
        trainer.validate(with_lora(base, use_dora=True), run.loader(tokens(12)))
        trainer.save_checkpoint("last.ckpt")

    def measure(_):
        PeakMemory("cpu")  # From now on, freed tensors leave no holes in the heap to be reused.
        export(out="warm-up")
        memory = PeakMemory("cpu")
        memory.reset()
        export("--merge", "--shard-size", "60MB")
        return memory.read()

    launch("1x1", save)
    peak = reference(measure)
    assert sum(file.stat().st_size for file in Path("out").iterdir()) > 300e6
    assert peak < 1.75 * 60e6
