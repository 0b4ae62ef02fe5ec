"""Models that torchao has converted to float8, emulated."""

from dataclasses import replace

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from lightning_sharded.parallel.tensor.planning.offline import resolve_offline
from tests.families import tiny
from tests.harness import assert_identical, launch, reference
from tests.models import tokens


def converted(recipe="rowwise", emulate=True):
    model = tiny("llama")
    if recipe is not None:
        config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
        convert_to_float8_training(model.net.model, config=config)
    return model


def distance(found, expected):
    pairs = [(found[name], expected[name]) for name in expected if "proj" in name]
    return max(float((a - b).norm() / b.norm()) for a, b in pairs)


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "1x1c2", "1x2c2"])
def test_rowwise_splits_and_is_nearer_to_one_device_than_float8_is_to_fp32(layout):
    def first_gradients(run, recipe="rowwise"):
        record = run.fit(converted(recipe), tokens(12))
        if run.layout:
            assert "net.model.layers.0.self_attn.q_proj" in run.last_trainer.strategy.plan.styles
        return record["grads"][0]

    expected = reference(first_gradients)
    rounding = distance(reference(lambda run: first_gradients(run, None)), expected)
    found = distance(launch(layout, first_gradients)[0], expected)
    assert found < rounding / 10


@pytest.mark.parametrize("recipe", ["rowwise", pytest.param("tensorwise", marks=pytest.mark.slow)])
def test_resume_is_exact_and_loads_on_another_layout(recipe):
    def train(run):
        whole_run = run.fit(converted(recipe), tokens(24), max_epochs=2)
        torch.manual_seed(0)
        first_epoch = run.fit(converted(recipe), tokens(24))
        run.last_trainer.save_checkpoint("saved.ckpt")
        resumed = run.fit(converted(recipe), tokens(24), max_epochs=2, ckpt_path="saved.ckpt")
        assert_identical(resumed["weights"], whole_run["weights"])
        return first_epoch["weights"]

    saved = launch("1x2", train)[0]
    loaded = launch(
        "2x1", lambda run: run.fit(converted(recipe), tokens(24), ckpt_path="saved.ckpt")
    )
    assert_identical(loaded[0]["weights"], saved)


def test_a_width_that_the_real_kernel_cannot_take_stays_whole():
    plan = str(resolve_offline(converted(emulate=False), {}, 2))
    assert "mlp (2): whole: float8 needs each rank's width to be a multiple of 16" in plan
    assert "down_proj" not in plan
