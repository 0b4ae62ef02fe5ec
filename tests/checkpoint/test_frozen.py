"""`save_frozen=False` leaves out only what comes again, and all ways back in check that it has."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from lightning_sharded import ShardedCheckpointIO, load_from_checkpoint, load_full_checkpoint
from lightning_sharded.tensors import checksum
from tests.families import BuiltLate, CausalLM, tiny, with_lora
from tests.harness import (
    assert_close,
    assert_identical,
    assert_refused,
    command,
    in_tiers,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched, train
from tests.models import Language, Net, sgd, tokens
from tests.parallel.test_adapters import qlora, save_base

FROZEN = "net.layers.0.mlp.down_proj.weight"


def small(run, **options):
    return [ShardedCheckpointIO(save_frozen=False, **options)] if run.layout else []


def fit(run, model, epochs=1, save="last.ckpt", **options):
    options = {"plugins": small(run), "max_epochs": epochs} | options
    weights = run.fit(model, tokens(24), **options)["weights"]
    if run.layout and save:
        run.last_trainer.save_checkpoint(save)
    return weights


def saved_names(path="last.ckpt"):
    return set(load_full_checkpoint(path)["state_dict"])


class Tuned(Language):
    """With a frozen layer, and frozen embeddings that are tied to the head."""

    def __init__(self, is_other=False):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            super().__init__()
        self.net.embed.requires_grad_(False)
        self.net.layers[0].requires_grad_(False)
        if is_other:  # The same values, in another order, on the last rank alone.
            weight = self.get_parameter(FROZEN)
            weight[-1, -2:] = weight[-1, -2:].flip(0)


def frozen_names(model):
    return {n for n, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_resumes_on_any_layout_and_loads_in_one_process():
    first = launch("2x2", lambda run: fit(run, Tuned()))[0]
    assert saved_names() == Tuned().state_dict().keys() - frozen_names(Tuned())
    assert_identical(weights_of(load_from_checkpoint(Tuned, "last.ckpt")), first)
    expected = reference(lambda run: fit(run, Tuned(), 2))
    for layout in ("3x1", "1x1"):
        resumed = launch(layout, lambda run: fit(run, Tuned(), 2, "next", ckpt_path="last.ckpt"))
        assert_close(resumed[-1], expected)
        assert saved_names("next") == saved_names()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("layout", "options"),
    [("4x1", {"replicate_size": 2}), ("2x1c2", {}), ("1x2", {"activation_checkpointing": True})],
)
def test_replicas_count_once(layout, options):
    weights = launch(layout, lambda run: fit(run, Tuned(), strategy=options))[0]
    assert FROZEN not in saved_names()
    assert_identical(weights_of(load_from_checkpoint(Tuned, "last.ckpt")), weights)


class ShardsItself(Tuned):
    def configure_model(self):
        fully_shard(self.net.layers[0], mesh=self.device_mesh["data_parallel"])


@pytest.mark.extended
def test_model_that_parallelizes_itself():
    weights = launch("2x1", lambda run: fit(run, ShardsItself()))[0]
    assert FROZEN not in saved_names()
    launch("3x1", lambda run: fit(run, ShardsItself(), 2, None, ckpt_path="last.ckpt"))
    assert_identical(weights_of(load_from_checkpoint(Tuned, "last.ckpt")), weights)


@pytest.mark.both_engines
def test_other_frozen_weights_are_refused_before_any_weight_changes():
    def scenario(run):
        fit(run, Tuned())
        model = Tuned(is_other=True)
        before = weights_of(model)
        with pytest.raises(RuntimeError, match=f"leaves out {FROZEN}.*same pretrained weights"):
            fit(run, model, 2, ckpt_path="last.ckpt")
        assert_identical(weights_of(model), before)

    launch("2x2", scenario)
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=f"leaves out {FROZEN}"):
            load_from_checkpoint(Tuned, "last.ckpt", is_other=True, strict=strict)
    for out in ("plain.ckpt", "weights.safetensors"):
        with pytest.raises(SystemExit, match="which only your code can make"):
            command("export", "last.ckpt", out)
        assert not Path(out).exists()


class Changes(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.net.layers[1].requires_grad_(False)
        with torch.no_grad():
            module.get_parameter(FROZEN).mul_(0.99)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        state = checkpoint["state_dict"]
        state["net.layers.0.mlp_norm.weight"] = state["net.layers.0.mlp_norm.weight"] * 2


def test_weights_that_have_changed_or_came_from_a_checkpoint_are_saved():
    def scenario(run):
        fit(run, Tuned(), callbacks=[Changes()])
        fit(run, Tuned(), 2, "resumed.ckpt", ckpt_path="last.ckpt")
        loaded = load_from_checkpoint(Tuned, "last.ckpt")
        return warnings_of(lambda: fit(run, loaded, save="loaded.ckpt"))

    assert any("leaves nothing out" in text for text in launch("2x1", scenario)[0])
    everything = Tuned().state_dict().keys()
    left_out = frozen_names(Tuned()) - {FROZEN, "net.layers.0.mlp_norm.weight"}
    assert saved_names() == saved_names("resumed.ckpt") == everything - left_out
    assert saved_names("loaded.ckpt") == everything


@pytest.mark.extended
@pytest.mark.parametrize("io", [{"single_file": True}, {"async_save": True}])
def test_lower_precision_and_other_ways_to_save(io):
    def scenario(run):
        options = {"strategy": {"cpu_offload": True}, "precision": "bf16-true"}
        weights = fit(run, Tuned(), plugins=small(run, **io), **options)
        run.last_trainer.strategy.checkpoint_io.teardown()
        model = Tuned()
        run.trainer().validate(model, run.loader(tokens(12), False), "last.ckpt", verbose=False)
        fit(run, Tuned(), 2, None, ckpt_path="last.ckpt", **options)
        return {name: weight.float() for name, weight in weights.items()}, weights_of(model)

    saved, loaded = launch("2x1", scenario)[0]
    assert FROZEN not in saved_names()
    assert_identical(loaded, saved)
    assert_identical(weights_of(load_from_checkpoint(Tuned, "last.ckpt")), saved)


@pytest.mark.both_engines
def test_fabric():
    def scenario(run, epochs, is_other=False):
        fabric = launched(run, plugins=small(run))
        net, teacher = Tuned(is_other).net, Net().requires_grad_(False)
        net, optimizer = fabric.setup(net, sgd(net))
        state = {"net": net, "teacher": fabric.setup(teacher), "optimizer": optimizer}
        if run.layout and Path("last.ckpt").exists():
            fabric.load("last.ckpt", state)
            assert fabric.load("last.ckpt")["teacher"].keys() == {"positions"}
        for _ in range(epochs):
            train(fabric, run, net, optimizer, tokens(24))
        if run.layout:
            fabric.save("last.ckpt", state)
        return weights_of(net)

    launch("2x2", partial(scenario, epochs=1))
    assert not saved_names() & {FROZEN, "teacher.embed.weight"}
    assert_refused("2x1", partial(scenario, epochs=1, is_other=True), f"leaves out {FROZEN}")
    resumed = launch("1x2", partial(scenario, epochs=1))[0]
    assert_close(resumed, reference(partial(scenario, epochs=2)))


def test_another_strategy_refuses_the_option_and_loses_nothing():
    def scenario(run):
        run.fit(Tuned(), tokens(12), plugins=[ShardedCheckpointIO(save_frozen=False)])
        run.last_trainer.save_checkpoint("last.ckpt")

    assert_refused(None, scenario, "save_frozen=False needs Sharded2DStrategy")
    assert saved_names() == Tuned().state_dict().keys()


def pretrained(**options):
    return AutoModelForCausalLM.from_pretrained("base", **options).train()


def lora(net=None, **options):
    return with_lora(CausalLM(net=net or pretrained()), **options).net


def resized():
    (net := pretrained()).resize_token_embeddings(44)
    return net


# Each with its family, and how many of the frozen weights a save must keep.
ADAPTED = {
    "lora": ("llama", lora, 0),
    "qlora": ("llama", qlora, 0),
    "new tokens": ("llama", lambda: lora(resized()), 2),
    "pissa": ("llama", partial(lora, init_lora_weights="pissa", target_modules=["q_proj"]), 2),
    "tied and transposed qlora": ("gpt2", qlora, 0),
    "stacked experts": ("mixtral", partial(lora, target_modules=["q_proj"]), 0),
    "dora": ("qwen2", partial(lora, use_dora=True), 0),
}


@pytest.mark.both_engines
@pytest.mark.parametrize("case", in_tiers(ADAPTED, quick=3))
def test_adapters_resume_and_export_as_from_a_whole_checkpoint(case):
    family, build, kept = ADAPTED[case]
    save_base(family, hidden_size=64)

    def scenario(run):
        fit(run, model := BuiltLate(build))
        frozen = frozen_names(model)
        run.last_trainer.strategy.checkpoint_io.save_frozen = True
        run.last_trainer.save_checkpoint("whole.ckpt")
        return frozen

    frozen = launch("2x2", scenario)[0]
    assert len(frozen & saved_names()) == kept

    def resumed(run):
        assert_identical(
            *(fit(run, BuiltLate(build), 2, None, ckpt_path=f"{n}.ckpt") for n in ("last", "whole"))
        )

    launch("2x1", resumed)
    for name in ("last", "whole"):
        command("export", f"{name}.ckpt", f"{name}-merged", "--format=hf", "--merge")
        command("export", f"{name}.ckpt", f"{name}-plain.ckpt")
    plain, whole = (torch.load(f"{name}-plain.ckpt")["state_dict"] for name in ("last", "whole"))
    assert list(plain) == list(whole)
    assert_identical(plain, whole)
    shutil.rmtree("base")
    for name in ("last", "whole"):
        command("export", f"{name}.ckpt", f"{name}-adapter", "--format=hf")
    for kind in ("merged", "adapter"):
        (own,), (expected,) = (Path(f"{n}-{kind}").glob("*.safetensors") for n in ("last", "whole"))
        assert_identical(load_file(own), load_file(expected))


class Adapted(CausalLM):
    def __init__(self, four_bit=False):
        super().__init__(net=qlora() if four_bit else lora())


@pytest.mark.extended
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_qlora_loads_in_one_process(precision):
    save_base(hidden_size=64)
    weights = launch("2x1", lambda run: fit(run, Adapted(True), precision=precision))[0]
    assert "net.base_model.model.lm_head.weight" not in saved_names()
    loaded = weights_of(load_from_checkpoint(Adapted, "last.ckpt", four_bit=True))
    assert_identical({name: loaded[name].to(each) for name, each in weights.items()}, weights)
    command("export", "last.ckpt", "out", "--format=hf", "--merge")


def test_base_model_is_checked_and_can_be_named():
    save_base()
    weights = launch("1x1", lambda run: fit(run, Adapted()))[0]

    def on_one_device(run):
        return fit(run, Adapted(), ckpt_path="last.ckpt", plugins=[ShardedCheckpointIO()])

    assert_identical(reference(on_one_device), weights)
    expected = load_from_checkpoint(Adapted, "last.ckpt").net.merge_and_unload().state_dict()
    shutil.move("base", "moved")
    merge = "export", "last.ckpt", "out", "--format=hf", "--merge"
    with pytest.raises(SystemExit, match=r'base" were found. Name .* --base'):
        command(*merge)
    torch.manual_seed(1)
    tiny("llama").net.save_pretrained("base")
    with pytest.raises(SystemExit, match=r"does not have the .* that the run was trained with"):
        command(*merge)
    assert not Path("out").exists()
    command(*merge, "--base", "moved")
    assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_checksum_depends_on_values_and_positions_and_not_on_blocks(dtype, monkeypatch):
    values = (torch.rand(6, 6, 4) * 200).to(dtype)
    variants = [values, -values, values.transpose(0, 1), values.flip(2), values.roll(1, 0)]
    sums = [int(checksum.checksum_of(each)) for each in variants]
    assert len(set(sums)) == len(sums)
    monkeypatch.setattr(checksum, "BLOCK", 3)
    assert [int(checksum.checksum_of(each)) for each in variants] == sums


def test_checksum_is_that_of_earlier_releases():
    assert int(checksum.checksum_of(torch.arange(12.0).view(3, 4))) == 2937344630601023488
