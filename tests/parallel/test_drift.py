"""The peers' copies of unsplit weights stay bit-equal, though their kernels round differently."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from tests.harness import assert_close, assert_identical, launch, reference, weights_of
from tests.integrations.test_fabric import batches, launched
from tests.models import WIDTH, Language, Layer, Net, adamw, cross_entropy, tokens


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, noise):
        ctx.noise = noise
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + 1e-6 * torch.randn(grad.shape, generator=ctx.noise).to(grad)), None


def noisy(run):
    noise = torch.Generator().manual_seed(run.rank)

    class Noisy(Layer):
        def forward(self, x):
            return Rounding.apply(super().forward(x), noise) * self.gain

    net = Net()
    net.layers = nn.ModuleList([Noisy(), Noisy()])
    for layer in net.layers:
        layer.gain = nn.Parameter(torch.ones(WIDTH))
    return net


class WithHooks(Callback):
    def on_train_start(self, trainer, module):
        module.net.embed.weight.register_hook(lambda grad: 2 * grad)


@pytest.mark.both_engines
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["2x2", "1x2"])
def test_noise_in_the_backward_pass(layout):
    def by_trainer(run, **options):
        model = Language(adamw, net=noisy(run))
        run.trainer(**options).fit(model, run.loader(tokens(60)))
        return weights_of(model)

    def by_fabric(run):
        """Its last window has no pass that syncs."""
        fabric, net = launched(run, {"resident_bytes": 10**7}), noisy(run)
        net, optimizer = fabric.setup(net, adamw(net))
        for batch in batches(fabric, run, tokens(24)):
            with fabric.no_backward_sync(net):
                fabric.backward(cross_entropy(net(batch[:, :-1]), batch))
        optimizer.step()
        return weights_of(net)

    def scenario(run):
        windows = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        hooked = by_trainer(run, callbacks=[WithHooks()], **windows)
        return by_trainer(run), by_trainer(run, **windows), hooked, by_fabric(run)

    first, *others = launch(layout, scenario)
    assert_close(first, reference(scenario))
    for other in others:
        assert_identical(other, first)
