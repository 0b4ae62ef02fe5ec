"""Each private name of torch's optimizers that we use means what we take it to mean."""

import torch
from torch import nn

from lightning_sharded.optim import upstream


def test_foreach():
    x = torch.full((4,), 2.0)
    upstream.foreach_scale([x[1:]], torch.tensor(2.0))
    assert upstream.foreach_norm([x], 1, torch.float64)[0] == 14


def test_hooks_around_an_update():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(0))
    optimizer.register_step_post_hook(lambda *_: calls.append(3))
    with upstream.around_update(optimizer, lambda *_: calls.append(1), lambda *_: calls.append(2)):
        optimizer.step()
    optimizer.step()
    assert calls == [0, 1, 2, 3, 0, 3]
