"""With tp_plan="auto", attention and MLP weights are really split, and the results hold."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

from lightning_sharded import load_full_checkpoint
from tests import families
from tests.families import FusedAttention, FusedGate, GroupedFusedAttention, tiny, with_lora
from tests.harness import assert_close, assert_identical, launch, reference, weights_of
from tests.models import Language, adamw, tokens

ROPE = {"num_key_value_heads": 4}
MODELS = {
    "llama": partial(tiny, "llama", tie_word_embeddings=True),
    **{name: partial(tiny, name) for name in ("mistral", "qwen2", "qwen3", "phi3", "olmo2")},
    **{name: partial(tiny, name) for name in ("gemma2", "gemma3_text")},
    "gpt_neox": partial(tiny, "gpt_neox", **ROPE),
    "gpt2": partial(tiny, "gpt2", **ROPE),
    "gpt2 eager": partial(tiny, "gpt2", attn_implementation="eager", **ROPE),
    "opt": partial(tiny, "opt", ffn_dim=48, word_embed_proj_dim=32, **ROPE),
    "bert": partial(families.masked_lm, "bert"),
    "roberta": partial(families.masked_lm, "roberta"),
    "vit": families.vit,
    "t5": families.t5,
    "whisper": families.whisper,
    "torch": lambda: Language(net=families.TorchTransformer(batch_first=True)),
    "torch, tokens first": lambda: Language(net=families.TorchTransformer(batch_first=False)),
    "nanogpt": partial(Language, attn=FusedAttention, mlp=families.sequential_mlp),
    "own names": partial(Language, attn=partial(GroupedFusedAttention, 2), mlp=FusedGate),
    "lora llama": lambda: with_lora(tiny("llama")),
    "lora gpt2": lambda: with_lora(tiny("gpt2", **ROPE)),
    "lora t5": lambda: with_lora(families.t5()),
    "lora nanogpt": lambda: with_lora(MODELS["nanogpt"](), target_modules=["c_attn", "c_proj"]),
}
FEW_KV_HEADS = {
    "one kv head": partial(tiny, "qwen3", num_key_value_heads=1),
    "one kv head, lora": lambda: with_lora(tiny("llama", num_key_value_heads=1)),
    "one kv head, fused": partial(Language, attn=partial(GroupedFusedAttention, 1)),
}
# Positions, lone layers, convolutions, and the narrow side of LoRA.
MAY_STAY_WHOLE = (
    *("position", "wpe", "token_type", "transform.dense", "lm_head.dense", "classifier", "patch"),
    *("cls_token", "conv", "relative_attention_bias", "lora_", "slopes"),
)


def whole_matrices(model):
    return [
        name
        for name, p in model.named_parameters()
        if p.ndim > 1 and p.placements[1].is_replicate()
        if not any(word in name for word in MAY_STAY_WHOLE)
    ]


def train_each(makers, layout):
    """One launch for several models. Returns what each left whole, with its plan."""

    def scenario(run):
        records, plans = {}, {}
        for name, make in makers.items():
            torch.manual_seed(0)
            model = make()
            records[name] = run.fit(model, tokens(24), tokens(12), num_sanity_val_steps=0)
            if run.layout:
                plans[name] = whole_matrices(model), str(run.last_trainer.strategy.plan)
        return records, plans

    (first, plans), *others = launch(layout, scenario)
    assert_close(first, reference(scenario)[0])
    for other, _ in others:
        assert_identical(other, first)
    return plans


@pytest.mark.parametrize(
    ("part", "shape", "engine"),
    [
        pytest.param(0, "2x2", "zero3", marks=pytest.mark.extended),
        (1, "1x2", "fsdp2"),
        *(pytest.param(part, "1x2", "fsdp2", marks=pytest.mark.extended) for part in range(2, 7)),
    ],
    indirect=["engine"],
)
def test_families(part, shape, engine):
    """The slow test below runs each at 2x2 on both engines."""
    assert_all_split({name: MODELS[name] for name in list(MODELS)[part::7]}, shape)


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.parametrize("name", MODELS)
def test_family_on_each_engine(name):
    assert_all_split({name: MODELS[name]})


def assert_all_split(makers, layout="2x2"):
    for name, (whole, plan) in train_each(makers, layout).items():
        assert whole == [], f"{name}:\n{plan}"
        assert "activations whole" not in plan, f"{name}:\n{plan}"


def test_fewer_kv_heads_than_ranks():
    plans = train_each(FEW_KV_HEADS, "1x2") | train_each({"two": partial(tiny, "llama")}, "1x4")
    for name, (whole, plan) in plans.items():
        # A fused layer of the user's own gives a whole result, whose gradient is whole too.
        assert ("weight summed" in plan) == (name != "one kv head, fused"), plan
        assert all(any(x in w for x in ("k_proj", "v_proj", "alpha")) for w in whole), (name, plan)


@pytest.mark.both_engines
def test_fused_and_uneven_weights_keep_their_rows_in_checkpoints():
    def make():
        return Language(adamw, attn=FusedAttention, mlp=FusedGate)

    def first_epoch(run):
        model = make()
        run.fit(model, tokens())
        run.last_trainer.save_checkpoint("saved.ckpt")
        return weights_of(model)

    saved = launch("2x2", first_epoch)[0]
    assert_identical(load_full_checkpoint("saved.ckpt")["state_dict"], saved)
    expected = reference(lambda run: run.fit(make(), tokens(), max_epochs=2))["weights"]
    found = launch(
        "3x1", lambda run: run.fit(make(), tokens(), max_epochs=2, ckpt_path="saved.ckpt")
    )
    assert_close(found[0]["weights"], expected)


def test_attention_maps_hidden_states_and_generation():
    def scenario(run):
        found = []
        bert = partial(families.tiny, "bert", is_decoder=True, attn_implementation="eager", **ROPE)
        for make in (MODELS["gpt2 eager"], bert, families.t5):
            model = make()
            run.fit(model, tokens(12))
            net, ids = model.net.eval(), tokens(2).to(model.device).clamp(3, 19)
            found.append(net.generate(ids, max_new_tokens=3, do_sample=False).cpu())
            if make is not families.t5:
                output = net(ids, output_attentions=True, output_hidden_states=True)
                found += [
                    torch.stack(x).detach().cpu() for x in (output.attentions, output.hidden_states)
                ]
        return found

    assert_close(launch("1x2", scenario)[1], reference(scenario))


def test_dropout_in_lora_and_in_torchs_attention_keeps_peers_equal():
    def scenario(run):
        torch_layers = families.TorchTransformer(batch_first=True)
        for module in torch_layers.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.3
        records = []
        for model in (with_lora(tiny("llama"), lora_dropout=0.3), Language(net=torch_layers)):
            records.append(run.fit(model, tokens(24)))
            assert whole_matrices(model) == [], run.last_trainer.strategy.plan
        return records

    assert_identical(*launch("1x2", scenario))


def pretrained(kind, name, inputs):
    def make():
        net = getattr(transformers, kind).from_pretrained(name).eval()  # no dropout
        return families.Supervised(
            net, inputs, optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-3)
        )

    return make


def pictures(batch):
    return {"pixel_values": families.waves(batch, 3, 224, 224), "labels": batch[:, 1]}


PRETRAINED = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", families.padded),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", families.padded),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", pictures),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", families.padded),
}


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name):
    kind, inputs = PRETRAINED[name]

    def scenario(run):
        model, losses = pretrained(kind, name, inputs)(), []
        model.on_before_backward = lambda loss: losses.append(model.all_gather(loss).mean().item())
        run.trainer().fit(model, run.loader(tokens(6), global_batch=2))
        assert not run.layout or whole_matrices(model) == [], model.trainer.strategy.plan
        return losses

    found, expected = launch("2x2", scenario, 600)[0], reference(scenario)
    print(name, max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)))
    assert_close(found, expected)
