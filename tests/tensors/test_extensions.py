"""C++ extensions read raw pointers, past Python. They get real memory, or an error with the fix."""

import ctypes
import types
from functools import partial

import deepspeed.ops.adagrad
import deepspeed.ops.adam
import deepspeed.ops.lion
import pytest
import torch
import torch.nn.functional as F
from deepspeed.ops.adam import FusedAdam, fused_adam
from torch import nn

from tests.harness import (
    assert_close,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
)
from tests.models import MLP, WIDTH, Language, Regression, tokens, vectors

pytestmark = pytest.mark.both_engines


def memory_of(tensor):
    """The floats at the address that `data_ptr()` gives in C++."""
    with torch._C.DisableTorchFunction():
        assert tensor.is_contiguous()
        address = torch._C.TensorBase.data_ptr(tensor)
        floats = (ctypes.c_float * tensor.numel()).from_address(address)
        return torch.frombuffer(floats, dtype=torch.float32).view(tensor.shape)


class Kernel(torch.autograd.Function):
    """It multiplies by a weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return memory_of(x) * memory_of(weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = map(memory_of, ctx.saved_tensors)
        return grad * weight, (grad * x).sum_to_size(weight.shape)


class Mixer(nn.Module):
    """As Mamba's, it passes on an activation and a weight of an inner layer that it never calls."""

    def __init__(self, scales):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.inner = nn.LayerNorm(scales, bias=False)

    def forward(self, x):
        return self.down_proj(Kernel.apply(F.silu(self.up_proj(x)), self.inner.weight))


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(("scales", "has_example"), [(32, True), (1, True), (1, False)])
def test_kernel_in_a_block_gets_real_memory(scales, has_example):
    """With one scale it would be right on a part of the features too."""

    def scenario(run):
        model = Language(mlp=partial(Mixer, scales))
        model.example_input_array = tokens(2)[:, :-1] if has_example else None
        record = run.fit(model, tokens(24), tokens(12))
        if run.layout and has_example:
            assert "a C++ extension needs them whole" in str(run.last_trainer.strategy.plan)
        return record

    assert_matches_reference("1x2", scenario)


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("what", ["weight", "logits"])
@pytest.mark.slow_path("saves nothing here")
def test_tensor_with_no_memory_is_refused_and_the_fix_works(what):
    def scenario(run, fix):
        model = Language()

        def loss(batch):
            logits, weight = model(batch[:, :-1]), model.net.head.weight
            if what == "weight":
                return logits.mean() + Kernel.apply(torch.ones(weight.shape), fix(weight)).std()
            return Kernel.apply(fix(logits), torch.ones(1)).square().mean()

        model.loss = loss
        try:
            return run.fit(model, tokens(24), strategy={"split_logits": what == "logits"})
        except RuntimeError as error:
            return error.__notes__

    for (note,) in launch("1x2", partial(scenario, fix=lambda x: x)):
        assert "A C++ extension" in note and "as_subclass(torch.Tensor)" in note
    assert_matches_reference("1x2", partial(scenario, fix=lambda x: x.as_subclass(torch.Tensor)))


def multi_tensor_adam(chunk_size, flag, lists, lr, beta1, beta2, eps, step, *_):
    """As DeepSpeed's CUDA kernel, it is launched by the last element of the last tensor."""
    if lists[0][-1].numel():
        for tensors in zip(*lists, strict=True):
            grad, weight, mean, square = map(memory_of, tensors)
            mean.lerp_(grad, 1 - beta1)
            square.lerp_(grad.square(), 1 - beta2)
            weight -= lr * mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)


@pytest.fixture
def kernel_in_python(monkeypatch):
    """The real one takes a minute to compile, and has other rules on the CPU."""
    kernels = types.SimpleNamespace(multi_tensor_adam=multi_tensor_adam)
    monkeypatch.setattr(fused_adam.FusedAdamBuilder, "load", lambda *_: kernels)


def assert_trains_and_resumes(optimizer):
    def scenario(run, **options):
        if run.layout is None:  # Stock Lightning drops a wrapper, which frees the CPU's kernels.
            optimizer.func.__del__ = lambda _: None
        # One row leaves most ranks an empty last shard.
        net = nn.Sequential(MLP(), nn.Linear(WIDTH, 1))
        model = Regression(net, lambda model: optimizer(model.parameters(), lr=1e-2))
        record = run.fit(model, vectors(24), gradient_clip_val=0.5, **options)
        run.last_trainer.save_checkpoint(f"{run.layout}.ckpt")
        return record["weights"]

    assert_matches_reference("2x2", scenario)
    resumed = launch("3x1", partial(scenario, ckpt_path="2x2.ckpt", max_epochs=2))[0]
    assert_close(resumed, reference(partial(scenario, max_epochs=2)))


def forget_the_kernel(optimizer):
    getattr(optimizer, "optimizer", optimizer).multi_tensor_adam = None


def test_fused_adam_steps_on_the_shards(kernel_in_python, monkeypatch):
    # DeepSpeed's optimizers for the CPU free their kernels in the same way.
    monkeypatch.setattr(FusedAdam, "__del__", forget_the_kernel, raising=False)
    assert_trains_and_resumes(partial(FusedAdam, eps=1e-3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(FusedAdam, eps=1e-3),
        partial(deepspeed.ops.adam.DeepSpeedCPUAdam, eps=1e-3),
        partial(deepspeed.ops.adagrad.DeepSpeedCPUAdagrad, eps=1e-3),
        partial(deepspeed.ops.lion.DeepSpeedCPULion),
    ],
    ids=lambda optimizer: optimizer.func.__name__,
)
def test_deepspeeds_compiled_optimizers(optimizer):
    reference(lambda _: bool(optimizer([torch.ones(1)])), seconds=600)  # It compiles the kernel.
    assert_trains_and_resumes(optimizer)


@pytest.mark.one_engine_will_do
def test_other_optimizer_with_a_kernel_is_refused(kernel_in_python):
    class Subclass(FusedAdam):
        pass

    def scenario(run):
        try:
            run.fit(Regression(MLP(), lambda model: Subclass(model.parameters())), vectors())
        except RuntimeError as error:
            raise RuntimeError(error.__notes__) from error

    assert_refused("2x1", scenario, "an optimizer's kernel")
