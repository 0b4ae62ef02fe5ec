"""After a `.data = ` in mid-step, a split layer's backward uses what one device's uses."""

import torch
from torch import nn

from tests.harness import assert_matches_reference
from tests.models import Language, tokens


class NoisyForward(Language):
    """Takes its noise back from the weights, and frees the MLPs' inputs, before backward."""

    def training_step(self, batch, batch_idx):
        weights = [m.weight for m in self.modules() if isinstance(m, nn.Linear)]
        kept, inputs = [weight.data for weight in weights], []
        for weight in weights:
            weight.data = 1.5 * weight.data
        norms = [layer.mlp_norm for layer in self.net.layers]
        hooks = [n.register_forward_hook(lambda *call: inputs.append(call[-1])) for n in norms]
        loss = super().training_step(batch, batch_idx)
        for weight, data in zip(weights, kept, strict=True):
            weight.data = data
        for hook, activation in zip(hooks, inputs, strict=True):
            hook.remove()
            activation.data = torch.zeros_like(activation)
        return loss


def test_backward_uses_the_weights_and_inputs_of_forward():
    assert_matches_reference("1x2", lambda run: run.fit(NoisyForward(), tokens()))
