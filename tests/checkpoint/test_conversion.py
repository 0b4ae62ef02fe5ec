"""The way in from Lightning's own checkpoints, and the way out."""

import os
from collections import OrderedDict
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from safetensors.torch import load_file
from torch import nn, optim
from transformers import AutoModelForCausalLM

from benchmarks.launch import devices_for
from lightning_sharded import ShardedCheckpointIO, load_from_checkpoint, load_full_checkpoint
from lightning_sharded.demos.llama import SmallLlama
from tests.families import tiny
from tests.harness import (
    assert_close,
    assert_identical,
    assert_refused,
    command,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.models import WIDTH, Language, Regression, adamw, grouped_with_schedule, tokens, vectors
from tests.saving import Everything, Pair, Sharded, save_after, save_with


def frozen():
    model = Language(adamw)
    model.net.layers[0].attn.requires_grad_(False)
    return model


def reversed_order(model):
    return optim.SGD(list(model.parameters())[::-1], 0.1, 0.9)


def labelled(model):
    return optim.SGD(list(model.net.named_parameters()), 0.1, 0.9)


CASES = {
    "groups": lambda: Language(grouped_with_schedule),
    "reordered": lambda: Language(reversed_order),
    "frozen": frozen,
    "labelled": lambda: Language(labelled),
    "no state": lambda: Language(lambda model: optim.SGD(model.parameters(), 0.1)),
}


@pytest.mark.both_engines
def test_ids_of_one_device_become_names(engine):
    def second_epochs(run):
        records = {
            name: run.fit(make(), tokens(), ckpt_path=f"{name}.ckpt", max_epochs=2)
            for name, make in CASES.items()
        }
        return records, run.fit(Everything(), tokens(), ckpt_path="several.ckpt", max_epochs=2)

    def first_epochs(run):
        for name, make in CASES.items():
            save_after(run, make(), 4, f"{name}.ckpt")
        save_after(run, Everything(), 8, "several.ckpt")

    reference(first_epochs)
    layout = "2x2" if engine == "fsdp2" else "2x1"
    assert_close(launch(layout, second_epochs)[0], reference(second_epochs))


def train_pair(run, model, path=None, **options):
    record = run.fit(model, vectors(), ckpt_path=path, max_epochs=2 if path else 1, **options)
    if not path:
        run.last_trainer.save_checkpoint("pair.ckpt")
    return record["weights"]


def test_layers_of_equal_shape_reordered_in_the_model():
    reference(lambda run: train_pair(run, Pair("ab")))
    expected = reference(lambda run: train_pair(run, Pair("ab"), "pair.ckpt"))
    assert_close(launch("2x1", lambda run: train_pair(run, Pair("ba"), "pair.ckpt"))[0], expected)


def test_stored_names_win_over_position():
    def by_name(order):
        return lambda m: optim.Adam([(n, m.get_parameter(n)) for n in order], 1e-2, eps=1e-3)

    names = ["a.weight", "b.weight", "a.bias", "b.bias"]
    reference(lambda run: train_pair(run, Pair(optimizer=by_name(names))))
    expected = reference(lambda run: train_pair(run, Pair(optimizer=by_name(names)), "pair.ckpt"))
    found = launch(
        "2x1", lambda run: train_pair(run, Pair(optimizer=by_name(names[::-1])), "pair.ckpt")
    )
    assert_close(found[0], expected)


def test_prefixes_of_compile_and_wrappers():
    def compiled():
        model = Pair()
        model.a = torch.compile(model.a, backend="eager")
        return model

    reference(lambda run: train_pair(run, compiled()))
    checkpoint = torch.load("pair.ckpt")
    assert "a._orig_mod.weight" in checkpoint["state_dict"]
    expected = reference(lambda run: train_pair(run, compiled(), "pair.ckpt"))
    assert_close(launch("2x1", lambda run: train_pair(run, compiled(), "pair.ckpt"))[0], expected)
    checkpoint["state_dict"] = {f"module.{k}": v for k, v in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "pair.ckpt")
    found = launch("2x1", lambda run: train_pair(run, Pair(), "pair.ckpt"))[0]
    assert_close(found, {k.replace("_orig_mod.", ""): v for k, v in expected.items()})


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["a.bias", "a.weight", "b.weight", "b.bias"], "a.bias has the shape (24,)"),
        (
            ["a.weight", "b.weight", "b.bias"],
            "4 parameters in the checkpoint and 3 now; they differ from b.weight",
        ),
    ],
)
def test_mismatch_names_the_parameter_and_changes_nothing(names, phrase):
    def scenario(run):
        torch.manual_seed(1)
        model = Pair(optimizer=lambda m: optim.AdamW(map(m.get_parameter, names)))
        before = weights_of(model)
        with pytest.raises(RuntimeError) as caught:
            train_pair(run, model, "pair.ckpt")
        assert phrase in str(caught.value)
        assert_identical(weights_of(model), before)

    reference(lambda run: train_pair(run, Pair()))
    launch("2x1", scenario)


def weights_then_biases(model):
    groups = [[model.a.weight, model.b.weight], [model.a.bias, model.b.bias]]
    return optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.03}], 1e-2, eps=1e-3)


def b_first(model):
    return optim.AdamW([*model.b.parameters(), *model.a.parameters()], 1e-2, eps=1e-3)


def assert_resumes_as_the_reference(optimizer, **options):
    expected = reference(
        lambda run: run.fit(Pair(optimizer=optimizer), vectors(), max_epochs=2), **options
    )
    found = launch(
        "3x1", lambda run: train_pair(run, Pair(optimizer=optimizer), "theirs.ckpt"), **options
    )
    assert_close(found[0], expected["weights"])


@pytest.mark.parametrize("optimizer", [weights_then_biases, b_first])
@pytest.mark.parametrize("source", ["folder", "file", "ddp"])
def test_checkpoints_of_lightnings_strategies(source, optimizer):
    def save(run):
        if source == "ddp":
            return save_with(run, DDPStrategy(), Pair(optimizer=optimizer))
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=source == "folder")
        return save_with(run, strategy, Sharded(optimizer=optimizer))

    launch("2x1", save)
    if (source, optimizer) == ("file", b_first):  # Ids 0 to 3, all of whose shapes fit both ways.
        resume = partial(train_pair, model=Pair(optimizer=optimizer), path="theirs.ckpt")
        assert_refused("2x1", resume, "belongs to b.weight", "or to a.weight")
    else:
        assert_resumes_as_the_reference(optimizer)


def test_file_whose_hook_rebuilt_the_state_dict():
    class RebuildsItsDict(Pair):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])

    reference(lambda run: train_pair(run, RebuildsItsDict(optimizer=b_first)))
    os.rename("pair.ckpt", "theirs.ckpt")
    assert_resumes_as_the_reference(b_first)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [weights_then_biases, b_first])
@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_checkpoints_of_fsdp_strategy(kind, optimizer):
    def save(run):
        devices = devices_for("cuda", 2)
        strategy = FSDPStrategy(
            parallel_devices=devices, state_dict_type=kind, auto_wrap_policy={nn.Linear}
        )
        save_with(run, strategy, Pair(optimizer=optimizer), accelerator="cuda")

    launch("2x1", save)
    assert_resumes_as_the_reference(optimizer)


def test_our_io_under_other_strategies():
    launch(
        "2x1",
        lambda run: save_with(
            run, DDPStrategy(), Pair(optimizer=b_first), plugins=[ShardedCheckpointIO()]
        ),
    )
    assert_resumes_as_the_reference(b_first)
    launch("2x1", lambda run: train_pair(run, Pair(optimizer=b_first)))
    resume = partial(train_pair, path="pair.ckpt", plugins=[ShardedCheckpointIO()])
    expected = reference(lambda run: run.fit(Pair(optimizer=b_first), vectors(), max_epochs=2))
    assert_close(reference(lambda run: resume(run, Pair(optimizer=b_first))), expected["weights"])


@pytest.mark.parametrize(
    "way", ["export", "single_file", pytest.param("async single_file", marks=pytest.mark.slow)]
)
def test_stock_lightning_resumes_what_we_give_it(way):
    def make():
        return Language(reversed_order)

    plugins = [ShardedCheckpointIO(single_file=way != "export", async_save="async" in way)]

    def save(run):
        save_after(run, make(), 4, "ours.ckpt", plugins=plugins)
        plugins[0].teardown()

    launch("2x2", save)
    path = "ours.ckpt"
    if way == "export":
        command("export", path, path := "plain.ckpt")
    expected = reference(lambda run: run.fit(make(), tokens(), max_epochs=2))["weights"]
    for layout in (None, "2x1"):
        found = launch(layout, lambda run: run.fit(make(), tokens(), ckpt_path=path, max_epochs=2))
        assert_close(found[0]["weights"], expected)


def test_hugging_face_loads_exported_weights(tmp_path):
    make = partial(tiny, "llama", tie_word_embeddings=True)
    trained = launch("2x2", lambda run: save_after(run, make(), 2))[0]["weights"]
    make().net.config.save_pretrained("model")
    command("export", "saved.ckpt", "model/model.safetensors", "--prefix", "net")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    assert_identical(
        {f"net.{k}": v for k, v in loaded.items()} | {"temperature": trained["temperature"]},
        trained,
    )

    command("export", "saved.ckpt", "half.SafeTensors", "--dtype", "BFloat16")
    assert_identical(load_file("half.SafeTensors"), {k: v.bfloat16() for k, v in trained.items()})
    with pytest.raises(SystemExit, match="Their names start with: temperature, net"):
        command("export", "saved.ckpt", "none.safetensors", "--prefix", "model")
    with pytest.raises(SystemExit, match="is the checkpoint itself"):
        command("export", "saved.ckpt", "saved.ckpt")


def test_load_from_checkpoint_and_inspect(capsys):
    make = partial(SmallLlama, vocabulary=37, width=16, layers=1, heads=2)
    trained = launch("2x2", lambda run: save_after(run, make(), 3))[0]["weights"]
    model = load_from_checkpoint(SmallLlama, "saved.ckpt", learning_rate=0.5)
    assert_identical(model.state_dict(), trained)
    assert (model.learning_rate, model.hparams.width) == (0.5, 16)
    assert_identical(load_full_checkpoint("saved.ckpt")["state_dict"], trained)

    command("inspect", "saved.ckpt")
    lines = capsys.readouterr().out.splitlines()
    assert {"step: 3", "layout: 2x2", "whole: yes", "weights: 0.0 MB in 12 tensors"} <= set(lines)


def test_plain_file_is_mapped_and_not_read_whole():
    class Wide(Regression):
        def __init__(self):
            super().__init__(nn.Linear(WIDTH, WIDTH))

        def on_load_checkpoint(self, checkpoint):
            with open("/proc/self/maps") as maps:
                raise RuntimeError(f"mapped: {'wide.ckpt' in maps.read()}")

    reference(
        lambda run: (run.fit(Wide(), vectors()), run.last_trainer.save_checkpoint("wide.ckpt"))
    )
    found = outcomes("2x1", lambda run: run.fit(Wide(), vectors(), ckpt_path="wide.ckpt"))
    assert [failure.message for failure in found] == ["mapped: True"] * 2
