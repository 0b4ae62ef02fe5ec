"""Parameters that share memory with another tensor, as after `a.weight.data = b.weight.data.T`.

On one device each has its own gradient and optimizer state, and all update the one memory. Shards
cannot do that, so these stay whole on every rank. Layers that hold one `Parameter` are sharded.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_sharded.init.deferred import memory_of, realize
from lightning_sharded.modules.forwards import stored_values, tensors_in
from lightning_sharded.modules.upstream import PRUNED_SUFFIX, parameter_slots
from lightning_sharded.tensors.shards import SHARES_MEMORY_WITH, has_own_format, is_sharded
from lightning_sharded.tensors.upstream import tree_leaves

_BUILT_FOR_DEVICE = "_sharded2d_built_for_device"
ALIGNMENT = 64  # bytes

Aliases = dict[str, Tensor]  # by name, tensors whose memory overlaps


@dataclass(frozen=True)
class _Extent:
    """Where a tensor's elements lie, in bytes. It does not keep that memory alive."""

    storage: weakref.ref[torch.UntypedStorage]
    space: str  # in which the addresses count
    start: int
    shape: tuple[int, ...]  # with the bytes of one element as the last dimension
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_Extent | None":
        memory = memory_of(tensor)
        if memory is None or is_lazy(memory) or is_sharded(memory) or has_own_format(memory):
            return None
        if memory.layout != torch.strided or memory.is_nested or not memory.numel():
            return None
        storage, size = memory.untyped_storage(), memory.element_size()
        # Two storages may lie over one NumPy array. On the meta device, all start at 0.
        space = f"meta {id(storage)}" if memory.is_meta else str(memory.device)
        start = storage.data_ptr() + int(memory.storage_offset()) * size
        strides = (*(stride * size for stride in memory.stride()), 1)
        return _Extent(weakref.ref(storage), space, start, (*memory.shape, size), strides)

    @property
    def stop(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.start + 1 + sum((length - 1) * stride for length, stride in steps)

    @property
    def is_dense(self) -> bool:
        return math.prod(self.shape) == self.stop - self.start

    def within(self, span: Tensor, start: int) -> Tensor:
        """Return its place in `span`, which has an element for each byte from `start` on."""
        return span.as_strided(self.shape, self.strides, self.start - start)

    def overlaps(self, other: "_Extent") -> bool:
        if self.space != other.space or self.stop <= other.start or other.stop <= self.start:
            return False
        if self.is_dense and other.is_dense:
            return True
        # They may still interleave, as the columns of one matrix do.
        start, stop = min(self.start, other.start), max(self.stop, other.stop)
        taken = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
        self.within(taken, start).fill_(True)
        return bool(other.within(taken, start).any())


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters, its buffers and the tensors in its modules' other attributes, each once."""
    named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    for path, module in model.named_modules():
        stored = set(map(id, stored_values(module)))
        for name, value in vars(module).items():
            # spectral_norm leaves such an alias, and replaces it in each call.
            if id(value) in stored and name + PRUNED_SUFFIX not in parameter_slots(module):
                for number, tensor in enumerate(tensors_in(value, objects=False)):
                    index = "" if tensor is value else f"[{number}]"
                    named.append((f"{path}.{name}{index}".removeprefix("."), tensor))
    firsts = {id(tensor): name for name, tensor in reversed(named)}
    return {name: tensor for name, tensor in named if firsts[id(tensor)] == name}


def _extents(tensors: dict[str, Tensor]) -> dict[str, _Extent]:
    return {name: extent for name, tensor in tensors.items() if (extent := _Extent.of(tensor))}


def find_aliases(model: nn.Module) -> list[Aliases]:
    """Return the groups of tensors that overlap in memory, and hold a parameter of the model."""
    tensors = _named_tensors(model)
    extents = _extents(tensors)
    groups = {name: {name} for name in extents}
    earlier: list[str] = []
    for name in sorted(extents, key=lambda name: (extents[name].space, extents[name].start)):
        own = extents[name]
        earlier = [n for n in earlier if extents[n].space == own.space]
        earlier = [n for n in earlier if extents[n].stop > own.start]
        for other in earlier:
            if name not in groups[other] and own.overlaps(extents[other]):
                joined = groups[name] | groups[other]
                groups.update(dict.fromkeys(joined, joined))
        earlier.append(name)
    parameters = dict(model.named_parameters())
    shared = dict.fromkeys(frozenset(groups[n]) for n in parameters if len(groups.get(n, ())) > 1)
    return [{name: tensors[name] for name in tensors if name in group} for group in shared]


def building_for_device() -> contextlib.AbstractContextManager[object]:
    """Return a context for code that builds on the CPU what one device builds on itself."""

    def on_register(module: nn.Module, name: str, parameter: Any) -> None:
        vars(module)[_BUILT_FOR_DEVICE] = True

    return nn.modules.module.register_module_parameter_registration_hook(on_register)


def _staying_put(model: nn.Module, device: torch.device) -> set[str]:
    """The parameters that one device would not move. `Module.to` gives each its own memory."""
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.device.type == device.type
        or _BUILT_FOR_DEVICE in vars(model.get_submodule(name.rpartition(".")[0]))
    }


def keep_aliases(model: nn.Module, device: torch.device) -> None:
    """Mark the parameters that would share memory on one device, and put that on the device."""
    parameters, staying = dict(model.named_parameters()), _staying_put(model, device)
    for parameter in parameters.values():  # A pickle of the model brings its old marks.
        vars(parameter).pop(SHARES_MEMORY_WITH, None)
    for aliases in find_aliases(model):
        own = aliases.keys() & parameters.keys()
        if not own <= staying:
            continue
        for name in own:
            other = next(other for other in aliases if other != name)
            vars(realize(parameters[name]))[SHARES_MEMORY_WITH] = other
        first = next(iter(aliases.values()))
        # Spawned ranks would otherwise all update the same memory.
        if first.device.type != device.type or (first.is_cpu and first.is_shared()):
            _move_together(aliases, device)


@torch.no_grad()
def _move_together(aliases: Aliases, device: torch.device) -> None:
    extents = _extents(aliases)
    start = min(extent.start for extent in extents.values()) // ALIGNMENT * ALIGNMENT
    stop = max(extent.stop for extent in extents.values())
    memory = torch.zeros(stop - start, dtype=torch.uint8, device=device)
    for name, tensor in aliases.items():
        extent = extents[name]
        span = memory[extent.start - start : extent.stop - start].view(tensor.dtype)
        span.copy_(tensor.detach().as_strided(span.shape, (1,)))
        tensor.data = span.as_strided(tensor.shape, tensor.stride())


def restoring_aliases(function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    """Return a function for spawned ranks, which first ties the modules in `arguments` again.

    Lightning's launcher gives each of their tensors a copy of its own.
    """
    modules = nn.ModuleList(m for m in tree_leaves(arguments) if isinstance(m, nn.Module))
    tensors = [tensor for aliases in find_aliases(modules) for tensor in aliases.values()]
    views = [(tensor, memory_of(tensor).detach()) for tensor in tensors]  # type: ignore[union-attr]
    return partial(_with_views_restored, views, function)


def _with_views_restored(
    views: list[tuple[Tensor, Tensor]], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    for tensor, view in views:
        tensor.data = view
    return function(*args, **kwargs)


class EarlierModels:
    """Remembers where the weights of models lay, before each was sharded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: list[tuple[str, _Extent, bool]] = []  # with whether each is trainable

    def add(self, model: nn.Module) -> None:
        """Note the next model, or raise a ValueError if it shares memory with an earlier one."""
        self._weights = [each for each in self._weights if each[1].storage() is not None]
        tensors, staying = _named_tensors(model), _staying_put(model, self._device)
        extents = _extents(tensors)
        for name, extent in extents.items():
            trains = tensors[name].requires_grad
            for other, theirs, other_trains in self._weights:
                if (trains or other_trains) and extent.overlaps(theirs):
                    raise ValueError(
                        f"{name} shares its memory with {other} of a model that is sharded "
                        "already, so updates would no longer reach both. Put both models in one "
                        "module and set that up, or clone() the tensor if it is meant as a copy."
                    )
        own = (name for name in extents if name in staying)
        self._weights += [(name, extents[name], tensors[name].requires_grad) for name in own]
