"""Each private name of torch that the watch uses means what we take it to mean."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_sharded.batch import upstream
from lightning_sharded.modules.upstream import persistent_buffers


class Noting(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_mode_that_is_switched_inside_others_outlives_them():
    ours, theirs = Noting(), Noting()
    with torch.device("cpu"), theirs:
        upstream.switch(ours, True)
        torch.ones(1)
    torch.zeros(1)
    assert upstream.is_on(ours)
    upstream.switch(ours, False)
    torch.rand(1)
    assert (ours.names, theirs.names, upstream.is_on(ours)) == (["ones", "zeros"], ["ones"], False)


def test_default_device_may_change_while_a_mode_is_on():
    ours = Noting()
    torch.set_default_device("meta")
    upstream.switch(ours, True)
    torch.set_default_device(None)
    assert upstream.is_on(ours) and torch.ones(1).is_cpu
    upstream.switch(ours, False)


def test_batch_norm_and_its_buffers():
    norm = nn.SyncBatchNorm(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert isinstance(norm, upstream.BatchNorm) and issubclass(nn.BatchNorm3d, upstream.BatchNorm)
    assert persistent_buffers(norm) == ["running_mean", "running_var", "num_batches_tracked"]
