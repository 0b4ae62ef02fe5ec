"""QLoRA and DoRA train, split, resume and export with one device's numbers."""

import copy
import os
from functools import partial
from pathlib import Path

import bitsandbytes
import pytest
import torch
from lightning.fabric import Fabric
from peft import PeftModel, prepare_model_for_kbit_training
from torch import nn
from torchao.quantization import to_nf4
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_sharded import load_from_checkpoint
from lightning_sharded.fabric import Sharded2DStrategy
from tests.families import BuiltLate, CausalLM, tiny, with_lora
from tests.harness import (
    CollectiveLog,
    assert_close,
    assert_matches_reference,
    command,
    in_tiers,
    launch,
    reference,
    whole,
)
from tests.models import WIDTH, Regression, tokens, vectors
from tests.parallel import test_padding

WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}


@pytest.fixture(autouse=True)
def _one_device_keeps_its_bytes_in_order(monkeypatch):
    """On CPUs with AVX-512, bitsandbytes repacks them in evaluation, and then trains wrongly."""
    has_kernel = bitsandbytes.nn.modules.has_avx512bf16()

    def only_when_sharded():
        return has_kernel and os.environ.get("WORLD_SIZE", "1") != "1"

    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", only_when_sharded)


def save_base(family="llama", **options):
    def save(_):
        net = tiny(family, **options).net
        for name, parameter in net.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, std=0.1)
        net.save_pretrained("base")

    launch(None, save, accelerator="cpu")


def four_bit(folder="base", **options):
    options = {"quant_type": "nf4", "use_double_quant": True} | options
    config = BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{name}": value for name, value in options.items()}
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def qlora(lora=None, **options):
    return with_lora(CausalLM(net=four_bit(**options)), **lora or {}).net.train()


def assert_blocks_are_split(run):
    if run.tp > 1:
        styles = list(run.last_trainer.strategy.plan.styles.values())
        assert styles.count("rowwise") == 4, str(run.last_trainer.strategy.plan)


CASES = {
    "llama": ("llama", WIDE, qlora),
    "dora": ("qwen2", WIDE, partial(qlora, {"use_dora": True})),
    "fused, with bytes stored as bf16": (
        "gpt2",
        {"hidden_size": 64},
        partial(qlora, quant_storage=torch.bfloat16, use_double_quant=False),
    ),
    "rows that end inside a block": (
        "llama",
        {"hidden_size": 36, "intermediate_size": 50, "num_key_value_heads": 1},
        partial(qlora, quant_type="fp4"),
    ),
}


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "2x1", "1x1c2", "1x2c2"])
@pytest.mark.parametrize("case", in_tiers(CASES, quick=1, in_ci=2))
def test_qlora_matches_one_device(case, layout):
    family, sizes, build = CASES[case]
    save_base(family, **sizes)

    def scenario(run):
        torch.compiler.set_stance("force_eager")  # bitsandbytes compiles for unknown devices.
        model = BuiltLate(build)
        record = run.fit(model, tokens(24), tokens(12))
        assert_blocks_are_split(run)
        if run.layout and run.cp == 1 and case == "llama":
            packed = [p for p in model.parameters() if p.dtype == torch.uint8]
            held = sum(p.to_local().numel() for p in packed)
            assert held * run.world_size == sum(p.numel() for p in packed)
        weights = record.pop("weights")
        # As bytes, since those that are stored as floats may be NaN.
        packed = {k: v.view(torch.uint8) for k, v in weights.items() if v.shape[1:] == (1,)}
        return record, weights | packed

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
def test_qlora_skips_padding():
    save_base(**WIDE)

    class Padded(BuiltLate):
        def loss(self, batch):
            return self.net(**test_padding.inputs(batch)).loss

    def scenario(run):
        torch.compiler.set_stance("force_eager")
        products = test_padding.Products()
        options = {"strategy": test_padding.SKIP, "callbacks": [products]}
        record = run.fit(Padded(qlora), test_padding.rows(24), **options)
        assert not run.layout or products.by_batch[-1] < 0.75 * products.by_batch[0]
        return record["losses"], record["grads"]

    assert_matches_reference("1x2", scenario)


DORA = {
    "biases": ("qwen2", {}, {}),
    "fused": ("gpt2", {}, {}),
    "one KV head": ("qwen2", {"num_key_value_heads": 1}, {"bias": "all"}),
    "dropout of nothing": ("qwen2", {}, {"lora_dropout": 1e-12}),
}


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("case", in_tiers(DORA, quick=1, in_ci=2))
def test_dora_blocks_are_split(case):
    family, sizes, lora = DORA[case]
    save_base(family, **sizes)

    def scenario(run):
        model = CausalLM(net=AutoModelForCausalLM.from_pretrained("base").train())
        record = run.fit(with_lora(model, use_dora=True, **lora), tokens(24))
        assert_blocks_are_split(run)
        return record

    assert_matches_reference("2x2", scenario)


@pytest.mark.both_engines
def test_qlora_resumes_on_any_layout_and_brings_its_scales():
    save_base(**WIDE)
    tiny("llama", **WIDE).net.save_pretrained("other")

    def train(run, epochs, folder="base", **options):
        model = BuiltLate(partial(qlora, folder=folder))
        weights = run.fit(model, tokens(24), max_epochs=epochs, **options)["weights"]
        if epochs == 1:
            run.last_trainer.save_checkpoint("last.ckpt")
        return weights

    expected = reference(partial(train, epochs=2))
    launch("2x2", partial(train, epochs=1))
    for layout in ("3x1", "1x1"):
        resumed = launch(layout, partial(train, epochs=2, folder="other", ckpt_path="last.ckpt"))
        assert_close(resumed[-1], expected)


class Tuned(CausalLM):
    def __init__(self):
        super().__init__(net=qlora())


@pytest.mark.parametrize("family", in_tiers(["llama", "gpt2"], quick=1))
@pytest.mark.slow_path("was replaced or resized")
def test_qlora_comes_out(family):
    save_base(family, hidden_size=64)

    def scenario(run):
        model = Tuned()
        run.fit(model, tokens(12))
        run.last_trainer.save_checkpoint("last.ckpt")
        with torch.no_grad():
            logits = model.net(tokens(2)).logits
            copied = copy.deepcopy(model.net)(tokens(2)).logits
            return logits, copied, whole(model.net.merge_and_unload()(tokens(2)).logits)

    logits, copied, merged = launch("2x2", scenario)[0]
    assert_close(copied, logits)
    command("export", "last.ckpt", "adapter", "--format", "hf")
    command("export", "last.ckpt", "merged", "--format", "hf", "--merge")
    assert "quantization_config" not in Path("merged/config.json").read_text()
    loaded = load_from_checkpoint(Tuned, "last.ckpt").net
    adapted = PeftModel.from_pretrained(four_bit(), "adapter").train()
    for net in (AutoModelForCausalLM.from_pretrained("merged"), adapted, loaded):
        assert_close(net(tokens(2)).logits, logits)
    # Merging in memory packs the weights again, and so rounds them.
    assert_close(merged, adapted.merge_and_unload().train()(tokens(2)).logits)


def replace_linears(net, make):
    for parent in list(net.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and name != "lm_head":
                setattr(parent, name, make(layer))


def hand_built(kind, **options):
    def make(layer):
        new = kind(layer.in_features, layer.out_features, layer.bias is not None, **options)
        new.load_state_dict(layer.state_dict())
        return new

    return make


class NF4Linear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.get_original_weight())


FORMATS = {
    "NF4 that is packed on the way to the device": hand_built(bitsandbytes.nn.LinearNF4),
    "torchao's NF4": NF4Linear,
    "int8": hand_built(bitsandbytes.nn.Linear8bitLt, has_fp16_weights=False),
}


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("kind", in_tiers(FORMATS, quick=1))
@pytest.mark.slow_path("have their own storage")
def test_layers_that_the_user_quantizes_train_and_resume(kind):
    def train(run, epochs, **options):
        model = tiny("llama", hidden_size=128, intermediate_size=128, head_dim=64)
        replace_linears(model.net, FORMATS[kind])
        record = run.fit(model, tokens(24), max_epochs=epochs, **options)
        if epochs == 1:
            run.last_trainer.save_checkpoint("last.ckpt")
        return record["losses"][-2:], record["grads"][-2:]

    expected = reference(partial(train, epochs=2))
    launch("2x2", partial(train, epochs=1))
    assert_close(launch("2x1", partial(train, epochs=2, ckpt_path="last.ckpt"))[0], expected)


def prepared():
    return with_lora(CausalLM(net=prepare_model_for_kbit_training(four_bit()))).net.train()


def packed_on_disk():
    net = AutoModelForCausalLM.from_pretrained("packed", device_map="cpu")
    return with_lora(CausalLM(net=net)).net.train()


class Generating(BuiltLate):
    def on_train_end(self):
        prompt = tokens(1).to(self.device)
        self.text = self.net.generate(prompt, max_new_tokens=3, do_sample=False).cpu()


OPTIONS = {
    "PEFT's own preparation": (prepared, {}),
    "packed on disk": (packed_on_disk, {}),
    "recompute and split tokens": (
        partial(qlora, {"use_dora": True}),
        {"strategy": {"activation_checkpointing": True, "sequence_parallel": True}},
    ),
    "offload": (qlora, {"strategy": {"cpu_offload": True}}),
}


@pytest.mark.parametrize("case", in_tiers(OPTIONS, quick=0, in_ci=2))
def test_qlora_with_other_options(case):
    build, options = OPTIONS[case]
    save_base(**WIDE)
    launch(None, lambda _: four_bit().save_pretrained("packed"))

    def scenario(run):
        model = Generating(build)
        record = run.fit(model, tokens(24), **options)
        assert_blocks_are_split(run)
        return record["losses"], record["grads"], model.text

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("precision", in_tiers(["bf16-mixed", "bf16-true"], quick=0, in_ci=1))
def test_in_bf16_it_is_as_near_to_fp32_as_one_device_is(precision):
    save_base(**WIDE)

    def gradients(run, precision=precision):
        model = CausalLM(net=qlora({"use_dora": True}))  # so that the adapters are drawn in fp32
        (grads,) = run.fit(model, tokens(12), precision=precision)["grads"]
        assert_blocks_are_split(run)
        return torch.cat([grad.float().flatten() for grad in grads.values()])

    exact = reference(partial(gradients, precision="32-true"))
    split, alone = launch("2x2", gradients)[0], reference(gradients)
    assert (split - exact).norm() < 1.5 * (alone - exact).norm() < 0.1 * exact.norm()


@pytest.mark.extended
def test_biases_take_the_compute_dtype_as_on_one_device():
    save_base("qwen2", **WIDE)

    def scenario(run):
        model = BuiltLate(partial(qlora, compute_dtype=torch.bfloat16))
        weights = run.fit(model, tokens(12))["weights"]
        return {name: value for name, value in weights.items() if name.endswith("bias")}

    assert_matches_reference("2x2", scenario, tolerance=0)


@pytest.mark.extended
def test_qlora_under_fabric():
    save_base(**WIDE)

    def scenario(run):
        strategy = Sharded2DStrategy(engine=run.engine) if run.layout else "auto"
        fabric = Fabric(accelerator="cpu", devices=run.world_size, strategy=strategy)
        fabric.launch()
        with fabric.init_module():
            net = qlora()
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        losses = []
        for _ in range(3):
            loss = net(input_ids=tokens(4), labels=tokens(4)).loss
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if run.layout:
                fabric.save("last.ckpt", {"net": net})
                fabric.load("last.ckpt", {"net": net})
        return losses

    assert_matches_reference("2x2", scenario)


def test_adapted_layers_with_one_input_share_a_sum():
    def scenario(run):
        log, sums = CollectiveLog(), []
        for model in (tiny("llama"), with_lora(tiny("llama"), target_modules="all-linear")):
            run.fit(model, tokens(24), callbacks=[log])
            hidden = 12 * (tokens(1).shape[1] - 1) * model.net.config.hidden_size
            sums.append(sum(c[0] == "all_reduce" and c[3] == hidden for c in log.training[-1]))
        return sums

    for plain, adapted in launch("1x2", scenario):
        assert 0 < adapted <= plain


def test_a_shared_input_may_be_written_to_between_its_layers():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(WIDTH, 16) for _ in range(3))
            self.out = nn.Linear(16, WIDTH)
            self.a.requires_grad_(False)

        def forward(self, x):
            hidden = 2 * x
            first = self.a(hidden) * self.b(x)
            hidden += 1
            return self.out(first + self.c(hidden))

    plan = {f"net.1.{name}": "colwise" for name in "abc"} | {"net.1.out": "rowwise"}

    def scenario(run):
        model = Regression(nn.Sequential(nn.Linear(WIDTH, WIDTH), Block()))
        return run.fit(model, vectors(), strategy={"tp_plan": plan})

    assert_matches_reference("1x2", scenario)
