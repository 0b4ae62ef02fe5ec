"""The plain tensors that layers compute with, in place of the parameters that rest on them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.modules.forwards import is_in_compiled_call
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    is_users_call,
    tree_leaves,
    tree_map_only,
)
from lightning_sharded.tensors.whole.functions import WEIGHT
from lightning_sharded.tensors.whole.upstream import plain_data, shares_storage

RULES = Rules()
CURRENT = "_sharded2d_successor"
"""The attribute that holds the parameter for which a tensor stands."""

# A working tensor's own `.grad`, past the property below. Use them under `as_plain_tensors`.
own_gradient: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]
set_own_gradient: Callable[[Tensor, Tensor | None], None] = Tensor.grad.__set__  # type: ignore[union-attr]

_VIEW_METHODS = (
    "detach t view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose "
    "permute movedim expand expand_as narrow select diagonal chunk split unbind __getitem__"
).split()


def _noting_views(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        # Compiled code checks its inputs' `.data` as it runs, and takes plain tensors alone.
        is_noted = is_users_call() and not is_in_compiled_call()
        return _as_working_views(result, self) if is_noted else result

    return noted


class _ParameterAlias(nn.Parameter):
    """Stands for a parameter. It has the same attributes, and is the same key in a dict."""

    def __hash__(self) -> int:
        current = current_parameter(self)
        return id(self) if current is self else hash(current)

    def __setattr__(self, name: str, value: Any) -> None:
        is_users = not name.startswith("_") and not hasattr(type(self), name)
        object.__setattr__(current_parameter(self) if is_users else self, name, value)


class _Working(_ParameterAlias):
    """It has no `__torch_function__`, so that the layer's operations cost nothing extra."""

    _may_be_written = False

    @property
    def data(self) -> Tensor:
        """An alias outside autograd. A write to it reaches the shards when the call ends."""
        self._may_be_written = True  # A write to `.data` leaves no trace.
        alias: Tensor = _noting_views(plain_data.__get__)(self)
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError("A sharded weight cannot change its shape while its layer runs.")
        vars(current_parameter(self))[WEIGHT].leave_storage_to_aliases()
        self.data.copy_(values)

    @property
    def grad(self) -> Tensor | None:
        """For the user's code, the gradient of the real parameter."""
        return current_parameter(self).grad if is_users_call() else super().grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if is_users_call():
            current_parameter(self).grad = value
        else:
            set_own_gradient(self, value)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        with as_plain_tensors():
            copy = nn.Parameter(self.detach().clone(), self.requires_grad)
        copied: nn.Parameter = memo.setdefault(id(self), copy)
        return copied

    T = property(_noting_views(Tensor.T.__get__))  # type: ignore[attr-defined]
    mT = property(_noting_views(Tensor.mT.__get__))  # type: ignore[attr-defined]

    @override
    def register_hook(self, hook: Any) -> Any:
        return current_parameter(self).register_hook(hook)

    @override
    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return current_parameter(self).register_post_accumulate_grad_hook(hook)


for _name in _VIEW_METHODS:
    setattr(_Working, _name, _noting_views(getattr(Tensor, _name)))


class WorkingParameter(_Working):
    """A weight in its layer's call. It looks other attributes up on the real parameter."""

    def __getattr__(self, name: str) -> Any:
        """Such as a flag that the user has set on the parameter."""
        attributes = vars(current_parameter(self))
        if name.startswith("_") or name not in attributes:
            raise AttributeError(name)
        return attributes[name]


@contextlib.contextmanager
def with_attributes_in_place(working: Iterable[Tensor]) -> Iterator[None]:
    """Return a context in which the compiler sees the real parameters' attributes on these.

    It finds none on a tensor whose class has a `__getattr__`, so `hasattr` is silently False.
    """
    changed = []
    for tensor in working:
        real = vars(current_parameter(tensor))
        names = [name for name in real if not name.startswith("_") and name != "hashes_as"]
        if names and is_working(tensor):
            own = {name: real[name] for name in names if name not in vars(tensor)}
            vars(tensor).update(own)
            object.__setattr__(tensor, "__class__", _Working)
            changed.append((tensor, own))
    try:
        yield
    finally:
        for tensor, own in changed:
            object.__setattr__(tensor, "__class__", WorkingParameter)
            for name in own:
                del vars(tensor)[name]


class StaleParameter(_ParameterAlias):
    """A parameter that user code may still hold, though it has no values. It acts as the real one.

    It is one from before sharding, or a working parameter outside its layer's call.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, name = args, called_name(func)
        if name in ("eq", "__eq__") and _is_same_key(func, args, {}) is True:
            return True
        args, kwargs = tree_map_only(StaleParameter, current_parameter, (args, kwargs or {}))
        is_method = (
            given and isinstance(given[0], StaleParameter) and func is getattr(Tensor, name, None)
        )
        return getattr(args[0], name)(*args[1:], **kwargs) if is_method else func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(current_parameter(self), name)


@RULES.add("eq __eq__")
def _is_same_key(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a set or a dict, which compares a parameter with a tensor that stands for it."""
    are_two = len(args) == 2 and isinstance(args[1], Tensor) and args[0] is not args[1]
    return (
        True
        if are_two and current_parameter(args[0]) is current_parameter(args[1])
        else NotImplemented
    )


class WorkingView(Tensor):
    """A view of a working parameter. Once that is released, it is a view of the real one."""

    source: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, WorkingView)]
        if any(map(_is_released, views)):
            args, kwargs = tree_map_only(WorkingView, _of_the_real_parameter, (args, kwargs))
            return func(*args, **kwargs)
        # The other class has its turn. A copy or a pickle is no view any more.
        if len(types) > 1 or called_name(func) in ("__deepcopy__", "__reduce_ex__"):
            with as_plain_tensors():
                args, kwargs = tree_map_only(cls, lambda v: v.as_subclass(Tensor), (args, kwargs))
            return func(*args, **kwargs)
        with as_plain_tensors():
            result = func(*args, **kwargs)
        return _as_working_views(result, views[0].source)


def _as_working_views(result: Any, source: Tensor) -> Any:
    """Mark those results that alias the working parameter."""
    if vars(current_parameter(source))[WEIGHT].unit is None:  # Its storage is never released.
        return result
    for value in result if isinstance(result, tuple) else (result,):
        if type(value) is Tensor and shares_storage(value, source):
            vars(value)["source"], value.__class__ = source, WorkingView
    return result


def _is_released(view: WorkingView) -> bool:
    return type(view.source) is StaleParameter and shares_storage(view, view.source)


def _of_the_real_parameter(view: WorkingView) -> Tensor:
    if not _is_released(view):
        return view
    with as_plain_tensors():
        geometry = view.shape, view.stride(), view.storage_offset()
        is_tracked = view.requires_grad
    parameter = current_parameter(view.source)
    return (parameter if is_tracked else parameter.detach()).as_strided(*geometry)


def current_parameter(parameter: Tensor) -> Tensor:
    """Return the real parameter for a stale or working one, and any other tensor as it is."""
    current: Tensor = vars(parameter).get(CURRENT, parameter)
    return current


def take_hint_of_write(working: Tensor) -> bool:
    """Whether its `.data` was taken since the last call."""
    return bool(vars(working).pop("_may_be_written", False))


def is_working(tensor: Tensor) -> bool:
    """Whether it is a weight at work in its layer, whose gradient the engine will reduce."""
    return type(tensor) is WorkingParameter


def storage_of(parameter: Tensor) -> torch.UntypedStorage:
    """Return the tensor's own storage, past any override."""
    with as_plain_tensors():
        return parameter.untyped_storage()
