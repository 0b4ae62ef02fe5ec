"""Each private name of torch's optimizers that we use means what we take it to mean."""

import inspect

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


def test_grad_scaler():
    scaler, parameter = torch.amp.GradScaler("cpu", 8.0), nn.Parameter(torch.ones(1))
    assert next(iter(inspect.signature(scaler._unscale_grads_).parameters)) == "optimizer"
    upstream.check_overflow_with(scaler, lambda *_: {torch.device("cpu"): torch.ones(())})
    scaler.scale(parameter.sum()).backward()
    scaler.step(torch.optim.SGD([parameter], 1.0))
    scaler.update()
    assert (parameter.item(), scaler.get_scale()) == (1.0, 4.0)


def test_whether_a_scaler_has_unscaled():
    scaler, parameter = torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter])
    for _ in range(2):
        scaler.scale(parameter.sum()).backward()
        assert not upstream.has_unscaled(scaler, optimizer)
        scaler.unscale_(optimizer)
        assert upstream.has_unscaled(scaler, optimizer)
        scaler.step(optimizer)
        scaler.update()


def test_attributes_of_schedulers_and_optimizers():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    inner = [torch.optim.lr_scheduler.StepLR(optimizer, size) for size in (2, 3)]
    state = torch.optim.lr_scheduler.ChainedScheduler(inner).state_dict()
    assert [own["step_size"] for own in upstream.inner_scheduler_states(state)] == [2, 3]
    optimizer.register_step_pre_hook(print)
    holders = [name for name, value in vars(optimizer).items() if "print" in repr(value)]
    assert holders and all(map(upstream.is_hook_dict, holders))
