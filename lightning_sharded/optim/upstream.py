"""The private names of torch that optimizers and clipping need. Each has a test."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@contextlib.contextmanager
def around_update(optimizer: Optimizer, before: Any, after: Any) -> Iterator[bool]:
    """Put two step hooks inside all of the user's. Gives False if the optimizer runs no hooks."""
    is_hooked = getattr(type(optimizer).step, "hooked", False)
    if not (is_hooked and "_optimizer_step_post_hooks" in vars(optimizer)):
        yield False
        return
    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after) as last:
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(last.id, last=False)
        yield True


def foreach_norm(tensors: list[Tensor], norm_type: float, dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, norm_type, dtype=dtype))


def foreach_scale(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)
