"""Keeping the state of an optimizer that steps on whole tensors sharded."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.tensors.quantized_state import is_quantized_state
from lightning_sharded.tensors.shards import take_share
from lightning_sharded.tensors.upstream import tree_leaves
from lightning_sharded.tensors.whole.proxies import LogicalTensor


def shard_whole_state(optimizer: Optimizer) -> None:
    """Shard the state that the optimizer made whole, as by `torch.zeros(p.shape)`.

    What anything else aliases stays as it is.
    """
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter)
        if not isinstance(state, dict) or not isinstance(parameter, LogicalTensor):
            continue
        if parameter._sharded_values.is_whole:
            continue
        for key in state:
            if _is_whole_copy(state[key], parameter):
                _shard_unless_aliased(state, key, parameter)


def _is_whole_copy(value: object, parameter: Tensor) -> bool:
    if type(value) is not Tensor or value.requires_grad or value.is_sparse:
        return False
    return value.shape == parameter.shape and value.is_contiguous()


def _shard_unless_aliased(state: dict[Any, Tensor], key: object, parameter: Tensor) -> None:
    """If its memory outlives the state's reference, something else has it, and it is put back."""
    tensor, storage = weakref.ref(state[key]), weakref.ref(state[key].untyped_storage())
    empty = state[key].new_empty(0)
    offset, strides = state[key].storage_offset(), state[key].stride()
    state[key] = take_share(parameter, state[key])
    if (whole := tensor()) is not None:
        state[key] = whole
    elif (memory := storage()) is not None:
        state[key] = empty.set_(memory, offset, parameter.shape, strides)


def state_tensors(optimizer: Optimizer) -> Iterator[object]:
    """Yield the leaves of the optimizer's state, in an order that is the same on all ranks."""
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter)
        for value in state.values() if isinstance(state, dict) else ():
            if is_quantized_state(value):
                value = value.codes
            yield from [value] if isinstance(value, Tensor) else tree_leaves(value)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the parameters of all the optimizer's groups."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
