"""A loop over norms takes few collectives, and never gets one from before a write."""

import pytest
import torch
import torch.distributed as dist

from tests.harness import assert_matches_reference, collectives_on, launch
from tests.models import Language, tokens


def norms(tensors, order=2):
    return torch.stack([tensor.detach().norm(order) for tensor in tensors]).cpu()


class Watching(Language):
    def __init__(self):
        super().__init__()
        self.seen = []

    def look(self):
        gradients = [p.grad for p in self.parameters()]
        self.seen += [norms(gradients), norms(self.parameters()), norms(gradients, torch.inf)]

    def on_after_backward(self):
        self.look()

    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.look()
        self.clip_gradients(optimizer, 0.1, "norm")
        self.look()
        self.clip_gradients(optimizer, 0.001, "value")
        self.look()
        self.net.norm.weight.grad.mul_(3)
        self.look()
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)
        if self.global_rank == 0:
            norms(self.parameters(), 1)
        self.seen.append(norms(self.parameters()))
        self.look()

    def on_train_batch_end(self, *_):
        self.look()
        weight = self.net.layers[0].mlp.up_proj.weight
        self.trainer.strategy.barrier()
        getattr(weight, "_local_tensor", weight).data.mul_(1.1)
        self.trainer.strategy.barrier()
        self.look()


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2"])
def test_norms_follow_each_write(layout):
    def scenario(run):
        model = Watching()
        run.fit(model, tokens(48), accumulate_grad_batches=2, strategy={"resident_bytes": "1GB"})
        return model.seen

    assert_matches_reference(layout, scenario)


def test_the_norms_of_all_gradients_take_two_sums():
    class Counting(Language):
        def on_before_optimizer_step(self, _):
            with collectives_on(dist.group.WORLD) as self.calls:
                norms(p.grad for p in self.parameters())

    def scenario(run):
        model = Counting(layers=4)
        run.fit(model, tokens(24))
        return [call[0] for call in model.calls]

    for calls in launch("2x1", scenario):
        assert calls == ["all_reduce"] * 2
