"""Hooks inside a recomputed block, which must run once as they do on one device.

The first pass runs each hook, and records what it did to the computation. The second pass repeats
that in the hook's place. So a hook that logs or captures runs once, and one that changes an
activation changes it alike in both passes, even if it has been removed by then.

Some effects cannot be repeated, such as a write to a weight. A call with one has no second pass.
Only what changes the computation may count as such, since ranks that split a block must agree, and
a hook that logs may be on one of them alone.
"""

import contextlib
import weakref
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
from lightning_sharded.modules.upstream import forward_hook_tables, hook_tables, parameter_slots
from lightning_sharded.runtime.options.offload import kept_on_device
from lightning_sharded.sharding.weights.working import current_parameter
from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.nested import leaves_in
from lightning_sharded.tensors.upstream import (
    called_name,
    tree_leaves,
    tree_map,
    tree_map_only,
    version_of,
)

_ABSENT = object()
_VIEWS = ("data", "detach", "__getitem__", "view", "flatten", "t", "T")
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_awaiting_backward: "weakref.WeakSet[HookReplay]" = weakref.WeakSet()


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
        return cls(_clone(tensor.detach()), tensor.requires_grad)

    def again(self) -> Tensor:
        return _clone(self.values.detach().requires_grad_(self.requires_grad))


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

    are_possible = has_written_weight = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._to_numpy = ("numpy", "__array__") if device.type == "cpu" else ()
        self._views_of_weights: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = called_name(func), func(*args, **(kwargs or {}))
        self.are_possible |= name in ("data", *self._to_numpy)
        target = args[0] if args else (kwargs or {}).get("tensor")  # as `nn.init` passes it
        if isinstance(target, nn.Parameter) or any(target is v for v in self._views_of_weights):
            is_in_place = name.endswith("_") and not name.endswith("__")
            if is_in_place or func.__name__ in _ASSIGNMENTS:
                self.has_written_weight = True
            elif name in _VIEWS:
                self._views_of_weights.append(result)
        return result


class HookReplay:
    """The hooks of one call of a block with these `inputs`. `modules` are those inside it."""

    def __init__(
        self, block: nn.Module, modules: Sequence[nn.Module], inputs: Any, device: torch.device
    ) -> None:
        self._block, self._modules, self._device = block, modules, device
        self._tables = [(table, dict(table)) for table in hook_tables(modules) if table]
        self._effects: defaultdict[tuple[int, int], list[_Effects]] = defaultdict(list)
        self._is_in_hook = False
        self.has_hooks = any(self._users_hooks())
        self.may_have_written = False  # to an activation, in a way that its graph may not show
        self.is_repeatable = True
        self._earlier_attributes: dict[tuple[nn.Module, str], Any] = {}
        if self.has_hooks:
            self._inputs = [weakref.ref(t) for t in _tensors_in(inputs) if type(t) is Tensor]
            _awaiting_backward.add(self)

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
            if not self.is_repeatable:
                self._effects.clear()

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
            for (module, name), value in self._earlier_attributes.items():
                _set_until(undo, module, name, value)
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
        versions = [list(map(_version, _memories(tensor))) for tensor in given]
        flags = [type(tensor) is Tensor and tensor.requires_grad for tensor in given]
        dicts = {i: dict(each) for i, each in enumerate(arguments) if isinstance(each, dict)}
        attributes = {owner: dict(vars(owner)) for owner in (self._block, *self._modules)}
        buffers, hooks = self._buffers(), self._hook_keys()
        # A change to a dict is repeated, but not one to a list or to another object.
        contents = [dicts.get(i, each) for i, each in enumerate(arguments)]
        held = _tensors_held_by(contents)
        surroundings = self._surroundings(contents, given)
        self._is_in_hook = True
        try:
            with _outside_checkpointing():
                with _UntrackedWrites(self._device) as untracked:
                    result = hook(module, *arguments)
                positions = {id(tensor): i for i, tensor in enumerate(given)}
                if any(id(t) not in positions for t in _tensors_in(result, LazyTensor)):
                    result = tree_map_only(LazyTensor, materialized, result)
        finally:
            self._is_in_hook = False
        known = {id(tensor) for tensor in (*held, *_tensors_in(result))}
        if (
            untracked.has_written_weight
            or self._surroundings(contents, given) != surroundings
            or self._hook_keys() - hooks
            or any(id(tensor) not in known for tensor in _tensors_held_by(result))
        ):
            self.is_repeatable = False

        def stand_in(tensor: Tensor) -> _Given | _Made:
            return _Given(positions[id(tensor)]) if id(tensor) in positions else _Made.of(tensor)

        effects = _Effects(tree_map_only(Tensor, stand_in, result))
        for position, (tensor, before) in enumerate(zip(given, versions, strict=True)):
            memories = _memories(tensor)
            if len(memories) > len(before):
                effects.gathered.append(position)
            for index, (memory, version) in enumerate(zip(memories, [*before, 0], strict=False)):
                if untracked.are_possible or _version(memory) != version:
                    effects.written[position, index] = _Made.of(memory)
                    self.may_have_written = True
            if type(tensor) is Tensor and tensor.requires_grad != flags[position]:
                self.is_repeatable &= tensor.requires_grad and _version(tensor) != before[0]
        for index, items in dicts.items():
            if _changed(items, arguments[index]):
                effects.dicts[index] = tree_map_only(Tensor, stand_in, dict(arguments[index]))
        for owner, items in attributes.items():
            for name in _changed(items, vars(owner)):
                effects.attributes.append((owner, name, _detached(vars(owner).get(name, _ABSENT))))
                self._note_earlier(owner, name, _detached(items.get(name, _ABSENT)))
        for place, (buffer, version) in self._buffers().items():
            earlier, earlier_version = buffers.get(place, (None, 0))
            if buffer is not earlier or version != earlier_version or untracked.are_possible:
                effects.attributes.append((*place, buffer.clone()))
        effects.generators = rng_state(self._device)
        self._effects[key].append(effects)
        return result

    def _note_earlier(self, module: nn.Module, name: str, value: Any) -> None:
        """This call and earlier ones of the block may have read the value that a hook replaces."""
        for call in _awaiting_backward:
            if call._block is self._block:
                call._earlier_attributes.setdefault((module, name), value)

    def _hook_keys(self) -> set[int]:
        return {key for table in forward_hook_tables(self._modules) for key in table}

    def _surroundings(self, contents: list[Any], given: list[Tensor]) -> list[Any]:
        """What the second pass depends on, and a hook's record does not cover."""
        kind, recorded = self._device.type, set(map(id, given))
        slots = [parameter_slots(owner) for owner in (self._block, *self._modules)]
        held = _tensors_held_by(contents)
        return [
            (torch.is_grad_enabled(), torch.is_autocast_enabled(kind)),
            [id(current_parameter(p)) for each in slots for p in each.values() if p is not None],
            [_version(tensor) for each in self._inputs if (tensor := each()) is not None],
            [id(tensor) for tensor in held],
            [_version(t) for t in held if type(t) is Tensor and id(t) not in recorded],
        ]

    def _buffers(self) -> dict[tuple[nn.Module, str], tuple[Tensor, int]]:
        return {
            (owner, name): (buffer, _version(buffer))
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
                for name, value in tree_map(real, items).items():  # A ModelOutput has no update.
                    arguments[index][name] = value
                for name in arguments[index].keys() - items.keys():
                    del arguments[index][name]
            for module, name, value in effects.attributes:
                _set_until(undo, module, name, value)
            set_rng_state(effects.generators, self._device)
            return tree_map(real, effects.result)


def _overwrite(target: Tensor, values: Tensor) -> None:
    """With no trace, and not at all where the hook only read `.data`, as of an expanded tensor."""
    if not torch.equal(target, values):
        target.data.copy_(values)


def _clone(tensor: Tensor) -> Tensor:
    """With the same strides, since those decide what a layer saves for backward."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_contiguous():
        return tensor.clone()
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(shape, strides)


def _detached(value: Any) -> Any:
    """With its graph, which holds the hook's record, a tensor would leak."""

    def detach(leaf: Any) -> Any:
        return leaf.detach().requires_grad_(leaf.requires_grad) if type(leaf) is Tensor else leaf

    return tree_map(detach, value) if _tensors_in(value) else value


def _version(tensor: Tensor) -> int:
    """A tensor from `inference_mode`, such as a mask that validation has cached, has none."""
    return 0 if type(tensor) is Tensor and tensor.is_inference() else version_of(tensor)


def _set_until(undo: contextlib.ExitStack, module: nn.Module, name: str, value: Any) -> None:
    undo.callback(_set, module, name, getattr(module, name, _ABSENT))
    _set(module, name, value)


def _set(module: nn.Module, name: str, value: Any) -> None:
    if value is not _ABSENT:
        setattr(module, name, value)
    elif hasattr(module, name):
        delattr(module, name)


def _changed(before: MutableMapping[str, Any], after: MutableMapping[str, Any]) -> list[str]:
    return [k for k in {*before, *after} if before.get(k, _ABSENT) is not after.get(k, _ABSENT)]


def _tensors_in(value: Any, kind: type[Tensor] = Tensor) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, kind)]


def _tensors_held_by(value: Any) -> list[Tensor]:
    """Also those in objects that torch's pytrees do not open, such as a dataclass."""
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor)]


def _memories(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that a write to this one may change."""
    if not isinstance(tensor, LazyActivation):
        return [] if isinstance(tensor, LazyTensor) else [tensor]
    part = tensor.local_activation()
    return [part] if tensor.is_unbuilt() else [part, tensor.materialize()]


def _outside_checkpointing() -> contextlib.AbstractContextManager[None]:
    """What a hook's own operations save is kept, since they do not run again."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept_on_device(tensor) if type(tensor) is Tensor else lambda: tensor,
        lambda unpack: unpack(),
    )
