"""The private names of torch that optimizers and clipping need. Each has a test."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz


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
    """Return the norm of each tensor, computed in `dtype`, in as few kernels as possible."""
    return list(torch._foreach_norm(tensors, norm_type, dtype=dtype))


def foreach_scale(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply each tensor by `factor` in place, in as few kernels as possible."""
    torch._foreach_mul_(tensors, factor)


def orthogonalized(direction: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Return the Newton-Schulz iteration's result, with the settings of a group of Muon."""
    settings = group["ns_coefficients"], group["ns_steps"], group["eps"]
    return _zeropower_via_newtonschulz(direction, *settings)


def muon_rate(group: Mapping[str, Any], shape: torch.Size) -> float:
    """Return the learning rate that Muon gives a matrix of this shape."""
    return _adjust_lr(float(group["lr"]), group["adjust_lr_fn"], shape)


def check_overflow_with(scaler: Any, replacement: Any) -> None:
    """Put `replacement(original, optimizer, *args)` in place of the scaler's look at gradients."""
    original = type(scaler)._unscale_grads_.__get__(scaler)
    scaler._unscale_grads_ = lambda *args: replacement(original, *args)


def has_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether the scaler has unscaled the optimizer's gradients since its last update."""
    return scaler.is_enabled() and bool(
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    )


def inner_scheduler_states(state: Mapping[str, Any]) -> list[Any]:
    """Return the states of the schedulers inside a SequentialLR or a ChainedScheduler."""
    return list(state.get("_schedulers", ()))


def is_hook_dict(attribute: str) -> bool:
    """Whether an optimizer's attribute of this name holds hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def new_torchao_moment(optimizer: Any, parameter: Tensor, signed: bool) -> Tensor:
    """Return the zeros with which torchao's Adam starts a moment. It quantizes only some shapes."""
    moment: Tensor = optimizer._new_buffer(parameter, signed)
    return moment


def without_overflow_check(scaler: Any) -> Any:
    """Return a copy of the scaler as it was before `check_overflow_with`."""
    plain = copy.copy(scaler)
    vars(plain).pop("_unscale_grads_", None)
    return plain
