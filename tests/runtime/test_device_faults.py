"""Faults that only a device with its own memory, queue and generator brings out."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.families import tiny
from tests.harness import (
    assert_close,
    assert_matches_reference,
    in_tiers,
    launch,
    weights_of,
    whole,
)
from tests.models import MLP, WIDTH, Language, Regression, adamw, tokens, vectors
from tests.programs.optimizers import OPTIMIZERS

pytestmark = [pytest.mark.needs_device, pytest.mark.both_engines]


@pytest.mark.parametrize(
    "source", in_tiers(["free memory", "each rank's own number", "uneven parts"], quick=1)
)
def test_ranks_keep_the_same_units_gathered(source, accelerator):
    """Ranks 0 and 3 are a byte short of a unit. If they alone gather it, all ranks hang."""
    if source == "free memory" and accelerator != "simulated":
        pytest.skip("It sets the device's free memory.")

    def scenario(run):
        model = Language(layers=3, tied=False)
        run.trainer().validate(model, run.loader(tokens(12), shuffle=False), verbose=False)
        options = {}
        if run.layout:
            first, second, *_ = (unit.gathered_bytes for unit in model._sharded2d.manager._units)
            budget = first + second - (run.rank in (0, 3))
            if source == "free memory":
                torch.sim.mem_get_info = lambda _: (4 * budget, 0)
            elif source == "uneven parts":  # The peers hold 19 and 18 rows of the embedding.
                options["resident_bytes"] = 18 * WIDTH * 4
            else:
                options["resident_bytes"] = budget
        trainer = run.trainer(strategy=options)
        result = trainer.validate(model, run.loader(tokens(48), shuffle=False), verbose=False)
        if run.layout:
            own = trainer.strategy.inflight_stats()
            assert trainer.strategy.broadcast(own) == own
        return result

    assert_matches_reference("2x2", scenario, seconds=30)


def test_offload_with_loss_scaling():
    def scenario(run):
        options = {"precision": "16-mixed", "gradient_clip_val": 0.5}
        return run.fit(Language(), tokens(), strategy={"cpu_offload": True}, **options)

    assert_matches_reference("2x2", scenario, 5e-3)


@pytest.mark.parametrize("layout", ["1x1", "2x2"])
@pytest.mark.every_layout
def test_offloaded_model_acts_as_one_on_the_device(layout):
    def scenario(run):
        model, seen = tiny("llama"), []
        prompt, weight = tokens(1), lambda: model.net.model.layers[0].mlp.up_proj.weight

        def look(*_):
            assert weight().device == weight().grad.device == model.device == run.device
            model.log("norm", weight().norm(), sync_dist=True)
            seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            seen.append(model.net(prompt.to(model.device)).logits.sum())
            seen.append((weight() @ torch.ones(32, device=model.device)).sum())

        model.on_before_optimizer_step = look
        run.fit(model, tokens(24), strategy={"cpu_offload": True})
        seen.append(model.net.generate(prompt.to(model.net.device), max_new_tokens=3))
        assert weight().detach().cpu().is_cpu and weight().cpu().is_cpu
        assert not run.layout or weight().to_local().is_cpu
        return [whole(value) for value in seen], weights_of(model)

    assert_matches_reference(layout, scenario, seconds=60)


@pytest.mark.extended
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("optimizer", ["muon", "fused", "fused subclass"])
def test_offload_with_other_optimizers_and_a_resume(optimizer):
    class Subclass(torch.optim.AdamW):
        pass

    make = {
        "muon": OPTIMIZERS["muon"],
        "fused": partial(adamw, fused=True),
        "fused subclass": lambda m: Subclass(
            m.parameters(), 1e-2, eps=1e-3, amsgrad=True, fused=True
        ),
    }[optimizer]

    def scenario(run):
        path, options = f"{run.layout}.ckpt", {"strategy": {"cpu_offload": True}}
        run.fit(Language(make), tokens(24), **options)
        run.last_trainer.save_checkpoint(path)
        return run.fit(Language(make), tokens(24), ckpt_path=path, max_epochs=2, **options)

    assert_matches_reference("2x1", scenario, 1e-2 if optimizer == "muon" else 1e-5, seconds=60)


@dataclass
class Activations:
    hidden: torch.Tensor


class Noisy(nn.Module):
    """It takes no tensor as an argument, and draws from the device's generator and Python's."""

    def __init__(self):
        super().__init__()
        self.mlp, self.drop = MLP(), nn.Dropout(0.3)

    def forward(self, given):
        return Activations(given.hidden + self.drop(self.mlp(given.hidden)) * random.random())


class NoisyStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Noisy(), Noisy())

    def forward(self, x):
        return self.layers(Activations(x)).hidden


def test_recomputation_draws_the_same_numbers_whatever_the_arguments():
    def fit(run, recomputes):
        torch.manual_seed(0), random.seed(0)
        strategy = {"activation_checkpointing": recomputes}
        return run.fit(
            Regression(NoisyStack()), vectors(24), strategy=strategy, precision="bf16-mixed"
        )

    for kept, recomputed in launch("2x2", lambda run: (fit(run, False), fit(run, True))):
        assert_close(recomputed, kept, 0)


def set_for_matrices():
    torch.backends.cuda.matmul.fp32_precision = "tf32"


def set_for_everything():
    torch.backends.fp32_precision = "tf32"


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    "allow_tf32",
    [set_for_matrices, set_for_everything, partial(torch.set_float32_matmul_precision, "high")],
)
def test_tf32_is_off_for_the_check_of_a_plan_alone(allow_tf32):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    class Notes(nn.Module):
        def forward(self, x):
            with open("notes", "a") as notes:  # The check would restore a list.
                print(*settings(), file=notes)
            return x

    def scenario(run):
        allow_tf32()
        model = Language(mlp=lambda: MLP(between=Notes()))
        run.fit(model, tokens(12))
        return settings(), "down_proj rowwise" in str(run.last_trainer.strategy.plan)

    assert launch("1x2", scenario)[0] == (("tf32", "tf32"), True)
    in_check, *_, in_training = Path("notes").read_text().splitlines()
    assert (in_check, in_training) == ("ieee ieee", "tf32 tf32")
