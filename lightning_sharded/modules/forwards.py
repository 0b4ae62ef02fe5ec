"""Putting code around one module's `forward`, and finding the tensors that come out of it."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.modules.upstream import BOOKKEEPING, child_slots, is_call_machinery
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.nested import leaves_in
from lightning_sharded.tensors.shards import is_sharded

LONGEST_SEARCHED = 256
_STORES = (Tensor, dict, list, tuple)


@dataclass
class _Wrapping:
    """A copy of the module gets its own forward back, which computes with the proxies."""

    inner: Callable[..., Any]
    around: Callable[..., Any]

    def names(self) -> list[str]:
        """Return the names of the wrappers, outermost first, and last that of what they wrap."""
        inner = getattr(self.inner, "__self__", None)
        rest = inner.names() if isinstance(inner, _Wrapping) else [_name_of(self.inner)]
        return [_name_of(self.around), *rest]

    def __repr__(self) -> str:
        return " > ".join(self.names())

    def __reduce__(self) -> tuple[Any, ...]:
        # A method is pickled as the attribute of its object that has its name.
        return SimpleNamespace, (), {"forward": self.inner}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapping":
        return _Wrapping(copy.deepcopy(self.inner, memo), _call)


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return getattr(function, "__qualname__", type(function).__name__)


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _Compiled:
    is_running = False


@contextlib.contextmanager
def letting_the_compiler_in() -> Iterator[None]:
    """Surround a compiled call whose weights are in place. Any other runs our wrappers eagerly."""
    before, _Compiled.is_running = _Compiled.is_running, True
    try:
        yield
    finally:
        _Compiled.is_running = before


def is_in_compiled_call() -> bool:
    """Whether a call under `letting_the_compiler_in` is running."""
    return _Compiled.is_running


@torch.compiler.disable(
    reason="A sharded layer gathers its weights as it is called. Compile the module before it is "
    "sharded, or use the strategy's compile=True, or set fullgraph=False."
)
def _run_eagerly(wrapping: _Wrapping, args: Any, kwargs: Any) -> Any:
    warn_on_first_rank(
        "Compiled code calls a sharded layer, which then runs eagerly. To compile its blocks, "
        "compile the module before it is sharded, or use the strategy's compile=True.",
        SlowPathWarning,
    )
    return wrapping.around(wrapping.inner, *args, **kwargs)


def wrap_forward(module: nn.Module, around: Callable[..., Any], is_traceable: bool = False) -> None:
    """Make `module.forward(...)` call `around(old_forward, ...)`.

    Unlike a hook, this also holds for code that calls `forward` directly. Printing
    `module.forward` lists the wrappers, in the order in which a call passes through them.

    Args:
        is_traceable: Whether the user's `torch.compile` may trace `around`. If not, compiled code
            runs the module eagerly.
    """

    def forward(wrapping: _Wrapping, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not (is_traceable or _Compiled.is_running):
            return _run_eagerly(wrapping, args, kwargs)
        return wrapping.around(wrapping.inner, *args, **kwargs)

    # Callers inspect the signature, as Hugging Face's generate does.
    signature = inspect.signature(module.forward)
    bound = inspect.Parameter("_wrapping", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(
        parameters=[bound, *signature.parameters.values()]
    )
    # A method, since torch.compile tells other callables apart and would compile each block anew.
    module.forward = MethodType(forward, _Wrapping(module.forward, around))


class StepWrappers:
    """Wrappers that are in place only in steps, so that a model on one rank stays a plain one."""

    def __init__(self) -> None:
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.is_in_step = False

    def add(self, module: nn.Module, around: Callable[..., Any]) -> None:
        """As `wrap_forward` with `is_traceable`, for a module that has its class's forward."""
        wrap_forward(module, around, is_traceable=True)
        self._forwards[module] = vars(module).pop("forward")

    def make_permanent(self) -> None:
        """Put them in place for good, as before other wrappers go around them."""
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        self._forwards = {}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Surround a step. A module that has since been given another forward keeps that."""
        modules = [module for module in self._forwards if "forward" not in vars(module)]
        for module in modules:
            vars(module)["forward"] = self._forwards[module]
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False
            for module in modules:
                if vars(module).get("forward") is self._forwards[module]:
                    del vars(module)["forward"]


def copy_with(module: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Make a copy or a pickle of the module have these attributes in place of its present ones."""

    def state() -> dict[str, Any]:
        own: dict[str, Any] = type(module).__getstate__(module)
        return {name: value for name, value in own.items() if value is not state} | dict(attributes)

    vars(module)["__getstate__"] = state


def stored_callables(module: nn.Module) -> dict[str, Any]:
    """Return the functions that a module keeps as attributes, by name."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and not is_call_machinery(name)
    }


class CodeWatch:
    """Tells whether a block still has the layers and functions that it was checked with."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._attributes = [
            (vars(inner), name)
            for inner in self._modules
            for name in stored_callables(inner)
            if name != "forward"
        ]
        self._checked = self._code()

    def _code(self) -> list[Any]:
        code: list[Any] = [attributes.get(name) for attributes, name in self._attributes]
        for module in self._modules:
            code += (type(module).forward, *child_slots(module).values())
        return code

    def has_changed(self) -> bool:
        """Whether a layer or a function was replaced since this object was made."""
        is_patched = any(
            "forward" in vars(inner) and not _is_wrapped_by_us(inner) for inner in self._modules[1:]
        )
        return is_patched or self._code() != self._checked


def _is_wrapped_by_us(module: nn.Module) -> bool:
    return isinstance(getattr(module.forward, "__self__", None), _Wrapping)


def stored_values(module: nn.Module) -> list[Any]:
    """Return the tensors and plain containers that a module keeps as attributes."""
    return [
        value
        for name, value in vars(module).items()
        if name not in BOOKKEEPING and isinstance(value, _STORES)
    ]


def tensors_in(value: Any, objects: bool = True) -> Iterator[Tensor]:
    """Yield the plain tensors in nested containers. Of a long list, only the last are searched.

    With `objects`, also those in dataclasses and distributions. A split activation counts as its
    part.
    """
    for leaf in leaves_in(value, objects, LONGEST_SEARCHED):
        if isinstance(leaf, LazyTensor):
            if (part := leaf.local_activation()) is not None:
                yield part
        elif isinstance(leaf, Tensor) and not is_sharded(leaf):
            yield leaf


def call_features(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> frozenset[object]:
    """Return what sets a call apart: side inputs that need a gradient, and flags that are on."""
    found: set[object] = set()
    main = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
    for key, value in (*enumerate(args), *kwargs.items()):
        if value is True:
            found.add((key, True))
        elif value is not main and value is not None:
            tensors = enumerate(tensors_in(value, objects=False))
            found.update((key, f"tensor {i}") for i, t in tensors if t.requires_grad)
    return frozenset(found)
