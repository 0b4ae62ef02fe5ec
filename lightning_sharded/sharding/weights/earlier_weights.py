"""A recomputation must use the weights of the forward call that it repeats."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.sharding.weights.working import current_parameter
from lightning_sharded.tensors.upstream import as_plain_tensors
from lightning_sharded.tensors.whole.access import Values
from lightning_sharded.tensors.whole.proxies import LogicalTensor, values_of


class _Found(NamedTuple):
    slots: dict[str, Any]
    name: str
    tensor: Tensor
    values: Values | None
    requires_grad: bool
    data: Tensor | None  # of a plain parameter, as on one rank


class WeightsOfCall:
    """Before backward, `functional_call` may return, `.data` be assigned or a weight be frozen."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._found = []
        with as_plain_tensors():
            for slots in map(parameter_slots, modules):
                for name, held in slots.items():
                    if held is not None:
                        tensor = current_parameter(held)
                        state = values_of(tensor), tensor.requires_grad
                        self._found.append(_Found(slots, name, tensor, *state, _data_of(tensor)))

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Return a context in which the modules have the weights and flags of the first call."""
        with contextlib.ExitStack() as undo:
            for slots, name, tensor, values, requires_grad, data in self._found:
                if values is not None and values is not values_of(tensor):
                    tensor = LogicalTensor.over(values).requires_grad_(requires_grad)
                elif data is not None and data.untyped_storage() is not tensor.untyped_storage():
                    tensor = nn.Parameter(data, requires_grad)
                with as_plain_tensors():
                    is_changed = tensor.requires_grad != requires_grad
                if is_changed:
                    tensor.requires_grad_(requires_grad)
                    undo.callback(tensor.requires_grad_, not requires_grad)
                current = slots.get(name)
                if current is not None and current_parameter(current) is not tensor:
                    undo.callback(slots.__setitem__, name, current)
                    slots[name] = tensor
            yield


def _data_of(tensor: Tensor) -> Tensor | None:
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return tensor.detach() if is_plain else None
