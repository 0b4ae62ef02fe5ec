"""Undoing what a probe's copy of a model does outside itself, as to a global list of losses."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.modules.upstream import BOOKKEEPING

_LIBRARIES = {"torch", "transformers", "peft", "lightning", "torchmetrics", "numpy", "einops"}
_CONTAINERS = (list, dict, set, deque)
_DEEPEST = 8  # steps from a module's class
_MOST_ITEMS = 64  # A longer container is restored, but its items are not searched.
_LARGEST_TENSOR = 2**16  # elements
_ABSENT = object()


@contextlib.contextmanager
def undoing_side_effects(model: nn.Module) -> Iterator[None]:
    """Restore what the model's code can reach by name: globals, closures and class attributes."""
    state = _OuterState()
    for module in model.modules():
        state.visit(type(module), _DEEPEST)
        for name, value in vars(module).items():
            # A copy of the module shares its functions with it, and copies all else.
            if name not in BOOKKEEPING and isinstance(value, FunctionType | MethodType | partial):
                state.visit(value, _DEEPEST)
    try:
        yield
    finally:
        for restore in state.restorers:
            restore()


def _is_users(module_name: str | None) -> bool:
    package = (module_name or "builtins").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return not (is_standard or package in _LIBRARIES)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _OuterState:
    def __init__(self) -> None:
        self.restorers: list[Callable[[], None]] = []
        self._seen: dict[int, tuple[Any, int]] = {}

    def visit(self, value: Any, depth: int) -> None:
        if depth <= self._seen.get(id(value), (None, 0))[1]:
            return
        self._seen[id(value)] = value, depth
        for child in self._note(value):
            self.visit(child, depth - 1)

    def _note(self, value: Any) -> list[Any]:
        """Note how to restore the value, and return what it leads to."""
        if isinstance(value, FunctionType):
            return self._note_function(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, type):
            return self._note_class(value)
        if isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # It is empty.
                self.restorers.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif isinstance(value, _CONTAINERS):
            self.restorers.append(partial(_restore_items, value, copy.copy(value)))
            items = value.values() if isinstance(value, dict) else value
            return list(items) if len(items) <= _MOST_ITEMS else []
        elif type(value) is Tensor and value.numel() <= _LARGEST_TENSOR and value.is_leaf:
            if not (value.requires_grad or value.is_meta or value.layout != torch.strided):
                self.restorers.append(partial(_restore_values, value, value.clone()))
        elif isinstance(value, SimpleNamespace) or _is_users(type(value).__module__):
            is_data = isinstance(value, nn.Module | Tensor | ModuleType)
            return [] if is_data else [type(value), getattr(value, "__dict__", None)]
        return []

    def _note_function(self, function: FunctionType) -> list[Any]:
        if not _is_users(function.__globals__.get("__name__")):
            return [getattr(function, "__wrapped__", None)]
        names = set(_names_in(function.__code__))
        found = self._note_names(function.__globals__, names)
        for module in [value for value in found if isinstance(value, ModuleType)]:
            if _is_users(module.__name__):
                found += self._note_names(vars(module), names)
        return [*found, *(function.__closure__ or ()), *(function.__defaults__ or ())]

    def _note_names(self, namespace: dict[str, Any], names: set[str]) -> list[Any]:
        before = {name: namespace[name] for name in names if name in namespace}
        self.restorers.append(partial(namespace.update, before))
        return list(before.values())

    def _note_class(self, kind: type) -> list[Any]:
        if not _is_users(kind.__module__):
            return []
        before = dict(vars(kind))

        def restore() -> None:
            for name, value in before.items():
                if vars(kind).get(name, _ABSENT) is not value:
                    setattr(kind, name, value)

        self.restorers.append(restore)
        return [*(v for name, v in before.items() if not name.startswith("__a")), *kind.__bases__]


def _restore_items(container: Any, before: Any) -> None:
    def contents(each: Any) -> list[int]:
        return [id(x) for x in ((*each, *each.values()) if isinstance(each, dict) else each)]

    if contents(container) != contents(before):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(before)


def _restore_values(tensor: Tensor, before: Tensor) -> None:
    if tensor.requires_grad or not torch.equal(tensor, before):
        tensor.detach_().copy_(before)
