"""Copies of a module to experiment on, so that the user's own is never run or changed."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from lightning_sharded.modules.hooks import computes_weight
from lightning_sharded.modules.upstream import BOOKKEEPING, skip_global_hooks, state_without_hooks
from lightning_sharded.parallel.tensor.linears.layers import linear_kind

M = TypeVar("M", bound=nn.Module)


def copy_module(module: M, weights: Callable[[Tensor], Tensor]) -> M:
    """Return a copy with the module's buffers, caches and settings, but none of its hooks.

    Each parameter of the copy holds `weights(parameter)`. A 4-bit layer becomes a plain one, since
    packed bytes can take no other values and get no gradient. So does a float8 layer, whose
    rounding would hide an error.
    """
    memo: dict[int, Any] = {id(m): object.__new__(type(m)) for m in module.modules()}
    stand_ins: dict[int, Tensor] = {}
    for layer in module.modules():
        if not (kind := linear_kind(layer)).is_plain:
            stand_ins[id(layer.weight)], left_out = kind.stand_in(layer)
            memo |= {id(layer): object.__new__(nn.Linear), **dict.fromkeys(map(id, left_out))}
    for parameter in module.parameters():
        values = weights(stand_ins.get(id(parameter), parameter).detach())
        memo[id(parameter)] = nn.Parameter(values, requires_grad=values.is_floating_point())
    for original in module.modules():
        state = state_without_hooks(original, keeps=computes_weight)
        for name, value in state.items():
            # Most attributes are empty tables of hooks, for which deepcopy is slow.
            is_empty = name in BOOKKEEPING and isinstance(value, dict | set) and not value
            state[name] = type(value)() if is_empty else copy_or_share(value, memo)
        vars(memo[id(original)]).update(state)
        skip_global_hooks(memo[id(original)])
    copied: M = memo[id(module)]
    return copied


class _CopiesActivations(TorchFunctionMode):
    """deepcopy refuses a tensor that has a history, as those in a cache do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    """Return a deep copy of the value, which shares only what cannot be copied."""
    if isinstance(value, Dataset | DataLoader | int | float | str | None):
        return value
    known = len(memo)
    try:
        with _CopiesActivations():
            return copy.deepcopy(value, memo)
    except Exception:  # Open files, locks and process groups have no copy.
        for half_made in list(memo)[known:]:
            if half_made != id(memo):
                del memo[half_made]
    if type(value) in (list, tuple):
        return type(value)(copy_or_share(item, memo) for item in value)
    if isinstance(value, dict):
        shallow = copy.copy(value)
        shallow.update({key: copy_or_share(item, memo) for key, item in value.items()})
        return shallow
    return value
