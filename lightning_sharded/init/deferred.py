"""Parameters that remember how they were initialized, and hold no values until asked for them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.upstream import (
    ASKED_BY_AUTOGRAD,
    as_plain_tensors,
    called_name,
    is_making_a_parameter,
    tree_leaves,
    tree_map_only,
)
from lightning_sharded.tensors.whole.upstream import storage_users

SMALLEST = 2**14  # elements
_RECIPE, _STANDS_FOR = "_sharded2d_recipe", "_sharded2d_stands_for"
# Beside the usual metadata, these are about gradients or make other tensors.
_NEED_NO_VALUES = frozenset(
    (
        *("grad", "requires_grad_", "register_hook", *ASKED_BY_AUTOGRAD),
        *("new_empty", "new_zeros", "new_tensor"),
    )
)
_RANDOM = frozenset(("uniform_", "normal_", "kaiming_uniform_"))
_OVERWRITES = _RANDOM | {"constant_", "fill_", "zero_"}
_UPDATES = frozenset("mul_ div_ add_ sub_ clamp_ erfinv_ __imul__ __itruediv__ __setitem__".split())
_COMPARISONS = frozenset(("lt", "gt", "__lt__", "__gt__"))  # as in trunc_normal_


class Draws(Enum):
    """What a deferred random initialization does to the global generator."""

    AS_USUAL = auto()  # It runs on scratch memory, so all values are those of a plain build.
    ONE_SEED = auto()  # This is quick.
    NONE = auto()  # No values will be asked for, so a loader need not read any.


_draws = ContextVar("draws", default=Draws.AS_USUAL)


class _Step(NamedTuple):
    path: tuple[Any, ...]  # indices, applied in turn
    write: Callable[[Tensor], object]
    generator: Tensor | None


@dataclass
class _Recipe:
    built_as: torch.dtype
    start: Callable[[], Tensor] | None = None  # before the steps; its result is never written to
    steps: list[_Step] = field(default_factory=list)


class Deferred(LazyTensor, nn.Parameter):
    """Any use but a usual initialization gives it its values, and makes it a plain Parameter."""

    real_class: type[nn.Parameter] = nn.Parameter

    @override
    def materialize(self) -> Tensor:
        return realize(self)

    @classmethod
    @override
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _dispatch(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        recipe = vars(self)[_RECIPE]
        if self.real_class is not nn.Parameter:
            duplicate = memo[id(self)] = values_of(self).as_subclass(self.real_class)
            own = {name: value for name, value in vars(self).items() if name != _RECIPE}
            vars(duplicate).update(deepcopy(own, memo))
            return duplicate
        if recipe.start is not None:  # It may be memory that a later write changes.
            return memo.setdefault(id(self), nn.Parameter(values_of(self), self.requires_grad))
        copy = without_values(self.shape, self.dtype, self.requires_grad)
        vars(copy)[_RECIPE] = replace(recipe, steps=list(recipe.steps))
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return realize(self).__reduce_ex__(protocol)


@cache
def _deferred_class(real: type[nn.Parameter]) -> type[Deferred]:
    """A library's own class keeps its name and its methods, since other code looks for them."""
    if real is nn.Parameter:
        return Deferred

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        sample = torch.empty(0, dtype=self.dtype, device="cpu")
        return self if sample.to(*args, **kwargs) is sample else realize(self).to(*args, **kwargs)

    return type(real.__name__, (Deferred, real), {"real_class": real, "to": to})


class _Alias(LazyTensor):
    """What `.data`, `detach()` or an index gives."""

    root: nn.Parameter
    path: tuple[Any, ...]

    @override
    def materialize(self) -> Tensor:
        root = realize(self.root)
        return _indexed(root if self.requires_grad else root.data, self.path)

    @classmethod
    @override
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _dispatch(func, args, kwargs)


class _NoLeaks(TorchFunctionMode):
    """`torch.tensor(w)` and `x.data = w` do not ask `w`, and would take its placeholder."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy = (Deferred, _Alias)
        if not any(issubclass(kind, lazy) for kind in types):
            if any(isinstance(value, lazy) for value in tree_leaves((args, kwargs))):
                args, kwargs = tree_map_only(lazy, materialized, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def deferring(draws: Draws) -> Iterator[None]:
    """Return a context in which the large parameters that modules register are deferred."""

    def on_register(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
        plain = (
            type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_floating_point()
        )
        if plain and parameter.numel() >= SMALLEST and parameter.is_contiguous():
            _keep_values_aside(parameter)
        return None

    token = _draws.set(draws)
    try:
        hook = nn.modules.module.register_module_parameter_registration_hook(on_register)  # type: ignore[arg-type]
        with hook, _NoLeaks():
            yield
    finally:
        _draws.reset(token)


def values_are_wanted() -> bool:
    """Whether the model being built will be used, and not only measured."""
    return _draws.get() is not Draws.NONE


def without_values(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    """Return a deferred parameter that nothing has initialized yet."""
    parameter = nn.Parameter(_placeholder(shape, dtype), requires_grad)
    vars(parameter)[_RECIPE], parameter.__class__ = _Recipe(dtype), Deferred
    return parameter


def was_initialized(parameter: Tensor) -> bool:
    """Whether the parameter has values, or a way to make them."""
    recipe = vars(parameter).get(_RECIPE)
    return recipe is None or recipe.start is not None or bool(recipe.steps)


def read_later(parameter: nn.Parameter, read: Callable[[], Tensor]) -> None:
    """Defer the parameter. `read` gives its values when they are needed."""
    _set_recipe(parameter, _Recipe(parameter.dtype, read), parameter.dtype)


def only_source_of(parameter: Tensor) -> Callable[[], Tensor] | None:
    """Return the `read` that `read_later` was given, if nothing has written to the weight since."""
    recipe = vars(parameter).get(_RECIPE)
    return recipe.start if recipe is not None and not recipe.steps else None


def memory_of(tensor: Tensor) -> Tensor | None:
    """Return the plain tensor in whose memory the values lie, or None if there is none yet."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    source = only_source_of(tensor)
    is_kept = isinstance(source, _Kept) and source.values.dtype == tensor.dtype
    return source() if source is not None and is_kept else None


def cast_later(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Give the parameter this dtype, but convert its values only when they are needed."""
    if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.grad is None:
        _keep_values_aside(parameter)
    if isinstance(parameter, Deferred):
        _set_recipe(parameter, vars(parameter)[_RECIPE], dtype)


@torch.no_grad()
def values_of(parameter: Tensor) -> Tensor:
    """Return the parameter's values as a new tensor. A deferred parameter stays so."""
    if not isinstance(parameter, Deferred):
        return parameter.detach().clone(memory_format=torch.contiguous_format)
    recipe: _Recipe = vars(parameter)[_RECIPE]
    values = torch.empty(parameter.shape, dtype=recipe.built_as, device="cpu")
    if recipe.start is None:
        values.fill_(math.nan)
    else:
        values.copy_(recipe.start())
    with torch.random.fork_rng(devices=[]):
        for step in recipe.steps:
            if step.generator is not None:
                torch.set_rng_state(step.generator)
            step.write(_indexed(values, step.path))
    return values.to(parameter.dtype)


def realize(parameter: nn.Parameter) -> nn.Parameter:
    """Give a deferred parameter its values and make it a plain one. Return the same object."""
    if isinstance(parameter, Deferred):
        recipe = vars(parameter)[_RECIPE]
        kept = isinstance(recipe.start, _Kept) and not recipe.steps
        with torch.inference_mode(False):
            values = recipe.start().to(parameter.dtype) if kept else values_of(parameter)
        forget(parameter)
        parameter.data = values
    return parameter


def replace_placeholder(tensor: Tensor) -> None:
    """Finish a `tensor.data = weight.data` outside `deferring`, which took only a placeholder."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if is_plain and (source := vars(tensor.untyped_storage()).get(_STANDS_FOR)):
        root, path = source
        tensor.data = _indexed(realize(root).data, path)


def forget(parameter: nn.Parameter) -> None:
    """Make a deferred parameter a plain one without its values, once those have been taken."""
    if isinstance(parameter, Deferred):
        del vars(parameter)[_RECIPE]
        parameter.__class__ = parameter.real_class  # type: ignore[assignment]


@dataclass(eq=False)
class _Kept:
    """What a parameter was made with: untouched memory, a mapped file, or the user's tensor."""

    values: Tensor

    def __call__(self) -> Tensor:
        return self.values


def _keep_values_aside(parameter: nn.Parameter) -> None:
    read_later(parameter, _Kept(parameter.data))


def _set_recipe(parameter: nn.Parameter, recipe: _Recipe, dtype: torch.dtype) -> None:
    forget(parameter)
    parameter.data = _placeholder(parameter.shape, dtype)
    vars(parameter)[_RECIPE], parameter.__class__ = recipe, _deferred_class(type(parameter))


def _placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    value = math.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device="cpu").expand(shape)


def _indexed(tensor: Tensor, path: tuple[Any, ...]) -> Tensor:
    for item in path:
        tensor = tensor[item]
    return tensor


def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = called_name(func)
    if name in _NEED_NO_VALUES:
        with as_plain_tensors():
            return func(*args, **kwargs)
    first: Any = args[0] if args else kwargs.get("tensor")
    rest = args[1:]
    options = {key: value for key, value in kwargs.items() if key != "tensor"}
    root, path = (first.root, first.path) if isinstance(first, _Alias) else (first, ())
    if name == "detach" and isinstance(first, _Alias) and is_making_a_parameter():
        return _as_parameter(first)
    if isinstance(root, Deferred):
        if func.__name__ == "__set__":
            if name == "data" and first is root and rest[0] is root:  # as in Module.to
                return None
        elif not any(isinstance(v, Tensor | torch.Generator) for v in tree_leaves((rest, options))):
            result = _without_values(func, name, first, root, path, rest, options)
            if result is not NotImplemented:
                return result
    args, kwargs = tree_map_only((Deferred, _Alias), materialized, (args, kwargs))
    return func(*args, **kwargs)


def _as_parameter(alias: _Alias) -> nn.Parameter:
    """For `nn.Parameter(alias)`, which wants a result of its argument's class."""
    values = alias.materialize().detach()
    alias.__class__ = nn.Parameter  # type: ignore[assignment]
    alias.data = values
    return nn.Parameter(values, requires_grad=False)


def _shares_its_memory(parameter: Deferred) -> bool:
    memory = memory_of(parameter)
    return memory is not None and storage_users(memory) > 1


def _without_values(
    func: Any,
    name: str,
    first: Tensor,
    root: Deferred,
    path: tuple[Any, ...],
    rest: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    def call(tensor: Tensor) -> Any:
        return func(tensor, *rest, **options)

    if name == "detach" and first is root and is_making_a_parameter():
        return nn.Parameter(realize(root))
    is_slicing = name == "__getitem__" and all(
        isinstance(i, int | slice) for i in tree_leaves(rest)
    )
    if name in ("data", "detach") or (is_slicing and not isinstance(rest[0], list)):
        with as_plain_tensors():
            alias = call(first).as_subclass(_Alias)
            alias.data = placeholder = _placeholder(alias.shape, alias.dtype)
        alias.root, alias.path = root, (*path, *rest)
        vars(placeholder.untyped_storage())[_STANDS_FOR] = alias.root, alias.path
        return alias
    if name in ("to", "float", "cpu", "contiguous"):
        sample = torch.empty(0, dtype=first.dtype, device="cpu")
        return first if call(sample) is sample else NotImplemented
    if name in _COMPARISONS:
        return call(_indexed(values_of(root), path))
    if _shares_its_memory(root):
        return NotImplemented  # The write must reach the other tensors in it.
    recipe: _Recipe = vars(root)[_RECIPE]
    if name in _OVERWRITES and not path:
        recipe = vars(root)[_RECIPE] = _Recipe(root.dtype)
    elif name not in _OVERWRITES | _UPDATES or recipe.built_as != root.dtype:
        return NotImplemented
    generator = None
    if name in _RANDOM and _draws.get() is not Draws.AS_USUAL:
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator().manual_seed(seed).get_state()
    elif name in _RANDOM:
        generator = torch.get_rng_state()
        call(_indexed(torch.empty(root.shape, dtype=root.dtype, device="cpu"), path))
    recipe.steps.append(_Step(path, call, generator))
    return first
