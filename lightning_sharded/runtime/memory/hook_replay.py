"""Hooks inside a recomputed block, which must run once as they do on one device.

The first pass runs each hook, and records what it did to the computation. The second pass repeats
that in the hook's place. So a hook that logs or captures runs once, and one that changes an
activation changes it alike in both passes, even if it has been removed by then.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sharded.comm.rng import rng_state, set_rng_state
from lightning_sharded.modules.hooks import is_users_hook
from lightning_sharded.modules.upstream import forward_hook_tables, hook_tables
from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.upstream import (
    called_name,
    tree_leaves,
    tree_map,
    tree_map_only,
    version_of,
)

_ABSENT = object()


@dataclass
class _Given:
    """Stands for one of the tensors that a hook was given."""

    position: int


@dataclass
class _Made:
    """Stands for a tensor that a hook has made or written."""

    values: Tensor
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Made":
        return cls(tensor.detach().clone(), tensor.requires_grad)

    def again(self) -> Tensor:
        return self.values.detach().requires_grad_(self.requires_grad).clone()


@dataclass
class _Effects:
    """What one call of a hook did."""

    result: Any = None
    gathered: list[int] = field(default_factory=list)  # positions among the given tensors
    written: dict[tuple[int, int], _Made] = field(default_factory=dict)
    dicts: dict[int, Any] = field(default_factory=dict)  # by argument, such as `kwargs`
    attributes: list[tuple[nn.Module, str, Any]] = field(default_factory=list)
    generators: dict[str, Any] = field(default_factory=dict)


class _UntrackedWrites(TorchFunctionMode):
    """Notices the ways to write to a tensor that its version does not count."""

    are_possible = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if called_name(func) == "data":
            self.are_possible = True
        return func(*args, **(kwargs or {}))


class HookReplay:
    """The hooks of one call of a block. `modules` are those inside it."""

    def __init__(
        self, block: nn.Module, modules: Sequence[nn.Module], device: torch.device
    ) -> None:
        self._block, self._modules, self._device = block, modules, device
        self._tables = [(table, dict(table)) for table in hook_tables(modules) if table]
        self._effects: defaultdict[tuple[int, int], list[_Effects]] = defaultdict(list)
        self._is_in_hook = False
        self.may_have_written = False  # through `.data`

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surround the first pass."""
        replaced = list(self._users_hooks())
        for table, key, hook in replaced:
            table[key] = partial(self._record, (id(table), key), hook)
        try:
            yield
        finally:
            for table, key, hook in replaced:
                if key in table:  # A hook may remove itself.
                    table[key] = hook

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Surround a later pass. A block with hooks runs in another way, so it has the same."""
        with contextlib.ExitStack() as undo:
            for table in hook_tables(self._modules):
                if table:
                    undo.callback(table.update, dict(table))
                    table.clear()
            for table, hooks in self._tables:
                undo.callback(table.clear)
                table.update(hooks)
            for table, key, _ in list(self._users_hooks()):
                table[key] = partial(self._replay, iter(self._effects[id(table), key]), undo)
            yield

    def _users_hooks(self) -> Iterator[tuple[dict[int, Any], int, Any]]:
        for table in forward_hook_tables(self._modules) if self._tables else ():
            yield from ((table, key, hook) for key, hook in table.items() if is_users_hook(hook))

    @torch.compiler.disable
    def _record(
        self, key: tuple[int, int], hook: Callable[..., Any], module: nn.Module, *arguments: Any
    ) -> Any:
        if self._is_in_hook:  # It has called a module, which the second pass will not.
            return hook(module, *arguments)
        given = _tensors_in(arguments)
        versions = [list(map(version_of, _memories(tensor))) for tensor in given]
        dicts = {i: dict(each) for i, each in enumerate(arguments) if isinstance(each, dict)}
        attributes, buffers = dict(vars(module)), self._buffers()
        self._is_in_hook = True
        try:
            with _outside_checkpointing():
                with _UntrackedWrites() as untracked:
                    result = hook(module, *arguments)
                positions = {id(tensor): i for i, tensor in enumerate(given)}
                if any(id(t) not in positions for t in _tensors_in(result, LazyTensor)):
                    result = tree_map_only(LazyTensor, materialized, result)
        finally:
            self._is_in_hook = False
        self.may_have_written |= untracked.are_possible

        def stand_in(tensor: Tensor) -> _Given | _Made:
            return _Given(positions[id(tensor)]) if id(tensor) in positions else _Made.of(tensor)

        effects = _Effects(tree_map_only(Tensor, stand_in, result))
        for position, (tensor, before) in enumerate(zip(given, versions, strict=True)):
            memories = _memories(tensor)
            if len(memories) > len(before):
                effects.gathered.append(position)
            for index, (memory, version) in enumerate(zip(memories, [*before, 0], strict=False)):
                if untracked.are_possible or version_of(memory) != version:
                    effects.written[position, index] = _Made.of(memory)
        for index, items in dicts.items():
            if _changed(items, arguments[index]):
                effects.dicts[index] = tree_map_only(Tensor, stand_in, dict(arguments[index]))
        for name in _changed(attributes, vars(module)):
            value = vars(module).get(name, _ABSENT)
            if type(value) is Tensor:  # With its graph, which holds this record, it would leak.
                value = value.detach().requires_grad_(value.requires_grad)
            effects.attributes.append((module, name, value))
        for place, (buffer, version) in self._buffers().items():
            earlier, earlier_version = buffers.get(place, (None, 0))
            if buffer is not earlier or version != earlier_version or untracked.are_possible:
                effects.attributes.append((*place, buffer.clone()))
        effects.generators = rng_state(self._device)
        self._effects[key].append(effects)
        return result

    def _buffers(self) -> dict[tuple[nn.Module, str], tuple[Tensor, int]]:
        return {
            (owner, name): (buffer, version_of(buffer))
            for owner in (self._block, *self._modules)
            for name, buffer in owner.named_buffers(recurse=False)
        }

    @torch.compiler.disable
    def _replay(
        self, calls: Iterator[_Effects], undo: contextlib.ExitStack, _: nn.Module, *arguments: Any
    ) -> Any:
        if (effects := next(calls, None)) is None:
            return None
        given = _tensors_in(arguments)

        def real(value: Any) -> Any:
            if isinstance(value, _Given):
                return given[value.position]
            return value.again() if isinstance(value, _Made) else value

        with _outside_checkpointing():
            for position in effects.gathered:
                materialized(given[position])
            for (position, index), made in effects.written.items():
                target = _memories(given[position])[index]
                if made.requires_grad and not target.requires_grad:
                    target.copy_(made.again())
                else:
                    _overwrite(target, made.values)
            for index, items in effects.dicts.items():
                arguments[index].update(tree_map(real, items))
                for name in arguments[index].keys() - items.keys():
                    del arguments[index][name]
            for module, name, value in effects.attributes:
                undo.callback(_set, module, name, getattr(module, name, _ABSENT))
                _set(module, name, value)
            set_rng_state(effects.generators, self._device)
            return tree_map(real, effects.result)


def _overwrite(target: Tensor, values: Tensor) -> None:
    """With no trace, and not at all where the hook only read `.data`, as of an expanded tensor."""
    if not torch.equal(target, values):
        target.data.copy_(values)


def _set(module: nn.Module, name: str, value: Any) -> None:
    if value is not _ABSENT:
        setattr(module, name, value)
    elif hasattr(module, name):
        delattr(module, name)


def _changed(before: MutableMapping[str, Any], after: MutableMapping[str, Any]) -> list[str]:
    return [k for k in {*before, *after} if before.get(k, _ABSENT) is not after.get(k, _ABSENT)]


def _tensors_in(value: Any, kind: type[Tensor] = Tensor) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, kind)]


def _memories(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that a write to this one may change."""
    if not isinstance(tensor, LazyActivation):
        return [] if isinstance(tensor, LazyTensor) else [tensor]
    part = tensor.local_activation()
    return [part] if tensor.is_unbuilt() else [part, tensor.materialize()]


def _outside_checkpointing() -> contextlib.AbstractContextManager[None]:
    """What a hook's own operations save is kept, since they do not run again."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach() if type(tensor) is Tensor else tensor, lambda tensor: tensor
    )
