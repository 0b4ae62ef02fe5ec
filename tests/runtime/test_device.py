"""What gloo on the CPU cannot show. These run on the simulated device, and on any GPU.

With one GPU, the ranks share it and still talk over NCCL.
"""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import (
    LAYOUTS,
    assert_close,
    assert_identical,
    assert_matches_reference,
    launch,
    weights_of,
)
from tests.models import MLP, WIDTH, Attention, Language, Regression, adamw, tokens, vectors
from tests.saving import save_after, train_stamped, whole_step

pytestmark = [pytest.mark.extended, pytest.mark.needs_device, pytest.mark.both_engines]


@pytest.mark.parametrize("layout", ["1x1", *LAYOUTS])
def test_training_over_nccl(layout):
    def scenario(run):
        options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}
        record = run.fit(Language(adamw), tokens(), tokens(24), **options)
        assert not run.layout or dist.get_backend() in ("nccl", "strict")
        return record

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize(("precision", "tolerance"), [("16-mixed", 5e-3), ("bf16-mixed", 3e-2)])
def test_mixed_precision(precision, tolerance):
    assert_matches_reference(
        "2x2", lambda run: run.fit(Language(), tokens(), precision=precision), tolerance
    )


def test_streams_hold_when_the_device_lags_behind(accelerator):
    def lag(*_):
        if accelerator == "cuda":  # The simulated device always lags.
            torch.cuda._sleep(20_000_000)

    class Lags(nn.Module):
        def forward(self, x):
            lag()
            if x.requires_grad:
                x.register_hook(lag)
            return x

    def scenario(run):
        model = Language(layers=4, mlp=lambda: MLP(between=Lags()))
        run.trainer(max_epochs=2).fit(model, run.loader(tokens()))
        return weights_of(model)

    assert_matches_reference("2x1", scenario)


def test_train_after_evaluation_and_a_move_to_the_cpu():
    def scenario(run):
        model = Language()
        run.trainer().validate(model, run.loader(tokens(12), shuffle=False), verbose=False)
        run.fit(model, tokens())
        return run.fit(model.cpu(), tokens())

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("layout", ["1x1", "2x2"])
def test_offloaded_state_stays_on_the_cpu(layout):
    def scenario(run):
        model, options = Language(adamw), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
        record = run.fit(model, tokens(), strategy={"cpu_offload": True}, **options)
        weight = model.net.layers[0].mlp.up_proj.weight
        moment = run.last_trainer.optimizers[0].state[weight]["exp_avg"]
        assert not run.layout or (weight.to_local().is_cpu and moment.to_local().is_cpu)
        return record

    assert_matches_reference(layout, scenario)


def test_sync_batchnorm():
    def scenario(run):
        net = nn.Sequential(MLP(), nn.BatchNorm1d(WIDTH), MLP())
        return run.fit(Regression(net), vectors(), sync_batchnorm=bool(run.layout))

    assert_matches_reference("2x2", scenario)


def test_resume_is_bit_exact_with_dropout_and_moves_to_the_cpu():
    def scenario(run):
        def make():
            torch.manual_seed(0)
            return Language(adamw, attn=partial(Attention, dropout=0.2), dropout=0.2)

        expected = save_after(run, make(), 6, "end.ckpt")["weights"]
        save_after(run, make(), 3)
        assert_identical(save_after(run, make(), 6, ckpt_path="saved.ckpt")["weights"], expected)
        return expected

    expected = launch("2x2", scenario)[0]
    resume = partial(save_after, model=Language(adamw), steps=6, ckpt_path="end.ckpt")
    assert_close(launch("3x1", resume, accelerator="cpu")[0]["weights"], expected, 0)


@pytest.mark.parametrize("io", [{"async_save": True}, {"single_file": False}], ids=str)
def test_save_holds_the_weights_of_its_own_step(io):
    def scenario(run):
        train_stamped(run, 3, **io)
        run.last_trainer.strategy.barrier()
        return whole_step("saves/last.ckpt")

    assert launch("2x2", scenario) == [3] * 4
