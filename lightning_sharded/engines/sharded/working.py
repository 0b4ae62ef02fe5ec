"""The plain tensors that layers compute with, in place of the parameters that rest on them."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.upstream import as_plain_tensors, called_name, tree_map_only

SUCCESSOR = "_sharded2d_successor"
"""The attribute that holds the parameter for which a tensor stands."""


class WorkingParameter(nn.Parameter):
    """Notes the aliases through which a layer can write without a trace, or keep its storage."""

    may_be_written = False

    @property
    def data(self) -> Tensor:
        self.may_be_written = True
        return self._noted(Tensor.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError("A sharded weight cannot change its shape while its layer runs.")
        self.data.copy_(values)  # Other storage would cut it off from its shard.

    def detach(self) -> Tensor:
        return self._noted(super().detach())

    def _noted(self, alias: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            vars(self).setdefault("aliases", weakref.WeakValueDictionary())[id(alias)] = alias
        return alias

    def register_hook(self, hook: Any) -> Any:
        return vars(self)[SUCCESSOR].register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return vars(self)[SUCCESSOR].register_post_accumulate_grad_hook(hook)

    def __getattr__(self, name: str) -> Any:
        return _users_attribute(self, name)


class Superseded(nn.Parameter):
    """A parameter that user code may still hold, though it has no values. It acts as the real one.

    It is one from before sharding, or a working parameter outside its layer's call.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args
        args, kwargs = tree_map_only(Superseded, successor_of, (args, kwargs or {}))
        name = called_name(func)
        if name in ("eq", "__eq__") and args[0] is args[1] and given[0] is not given[1]:
            return True  # for a set or a dict that has the old one as its key
        is_method = (
            given and isinstance(given[0], Superseded) and func is getattr(Tensor, name, None)
        )
        return getattr(args[0], name)(*args[1:], **kwargs) if is_method else func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(successor_of(self), name)


def successor_of(parameter: Tensor) -> Tensor:
    successor: Tensor = vars(parameter).get(SUCCESSOR, parameter)
    return successor


def _users_attribute(parameter: Tensor, name: str) -> Any:
    """Such as a flag that the user has set on the parameter."""
    attributes = vars(successor_of(parameter))
    if name.startswith("_") or name not in attributes:
        raise AttributeError(name)
    return attributes[name]


def storage_of(parameter: Tensor) -> torch.UntypedStorage:
    with as_plain_tensors():
        return parameter.untyped_storage()
