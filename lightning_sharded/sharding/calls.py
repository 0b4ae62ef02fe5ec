"""Putting working weights on a module for as long as its forward runs."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.comm.lockstep.protocol import Request
from lightning_sharded.modules.forwards import (
    CodeWatch,
    call_features,
    letting_the_compiler_in,
    stored_values,
    tensors_in,
)
from lightning_sharded.modules.hooks import is_any_watched, is_watched_by_user
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.sharding.units.grouping import backward_needs_weights
from lightning_sharded.sharding.units.unit import Unit
from lightning_sharded.sharding.weights.weight import Weight, Weights, weight_of
from lightning_sharded.sharding.weights.working import (
    WorkingView,
    storage_of,
    take_hint_of_write,
    with_attributes_in_place,
)
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.shards import is_sharded
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    current_backward,
    is_transforming,
    is_view,
    outside_transforms,
    tree_map_only,
    version_of,
)


class _Slot(NamedTuple):
    owner: nn.Module
    parameters: dict[str, Any]
    name: str
    weight: Weight
    # cuDNN moves a recurrent layer's weights into a buffer of its own, so it gets copies.
    copied: bool


class CallSite:
    """Goes around the forward of `module`, which gathers the parameters of `members`."""

    def __init__(
        self,
        module: nn.Module,
        members: list[nn.Module],
        split_layers: Collection[nn.Module],
        weights: Weights,
    ) -> None:
        self._module, self._members = module, members
        self._scheduler, self._backward = weights.scheduler, weights.backward
        self._access, self._all_weights = weights.access, weights
        slots = [
            _Slot(member, parameter_slots(member), name, weight, isinstance(member, nn.RNNBase))
            for member in members
            for name, parameter in parameter_slots(member).items()
            if (weight := weight_of(parameter)) is not None
        ]
        self._weights = list(dict.fromkeys(slot.weight for slot in slots))
        self._in_no_unit = [weight for weight in self._weights if weight.unit is None]
        self._units = list(dict.fromkeys(w.unit for w in self._weights if w.unit))
        # A split or rounded weight suits only its own layer. Others go on seeing the true one.
        self._all_slots = [s for s in slots if s.weight.cut is None or s.owner in split_layers]
        self._slots = [s for s in self._all_slots if s.owner is module or s.weight.is_exact]
        self._inner_owners = {slot.owner for slot in self._slots} - {module}
        self._backward_needs_weights = backward_needs_weights(module, members)
        # torch's own layers store no alias of a weight.
        self._may_store = [m for m in members if not type(m).__module__.startswith("torch.nn.")]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` with the module's units gathered, and arrange for their backward."""
        if torch.compiler.is_compiling():  # A CompiledCallSite around this one has done it all.
            return forward(*args, **kwargs)
        if is_transforming():
            return self._run_transformed(forward, args, kwargs)
        self._access.forget_latest()
        if self._access.mirrors.active:
            self._access.mirrors.absorb(w.sharded_param._sharded_values for w in self._weights)
        for unit in self._units:
            if unit.callers and unit.was_written:
                self._scheduler.refresh(unit)
        units = [unit for unit in self._units if not unit.callers]
        if not units:
            output = self._run(forward, args, kwargs)
            # A loss on features that a hook captured enters the outer call here.
            if self._units and torch.is_grad_enabled():
                inner = _made_by_call(output, args, kwargs)
                self._backward.add_entries(self._units[0].call, inner)
            return output
        recomputing = current_backward() != -1
        call = self._backward.begin_forward(units, self._backward_needs_weights)
        for unit in units:
            unit.begin_call()
            unit.call = call
        try:
            for unit in units:
                self._scheduler.fetch(
                    unit, Request.GATHER_FOR_BACKWARD if recomputing else Request.GATHER
                )
                unit.watch_for_writes()
            if recomputing:
                self._backward.keep_for_backward(units)
            output = _own_storage(self._run(forward, args, kwargs), units)
            for unit in units:
                unit.keep_writes()
            stored = self._stored_tensors()
            self._move_stored_aliases(units, stored)
        finally:
            for unit in units:
                unit.end_call()
        if isinstance(output, LazyTensor) and output.has_own_weights and len(self._members) == 1:
            call.needs_weights = False
        self._scheduler.after_use()
        self._backward.end_forward(call)
        if torch.is_grad_enabled():  # Backward may also enter by a stored auxiliary loss.
            self._backward.add_entries(call, _made_by_call([output, stored], args, kwargs))
        return output

    def _stored_tensors(self) -> list[Tensor]:
        # Hooks store on any module, but without gradients only aliases of weights matter here.
        members = self._members if torch.is_grad_enabled() else self._may_store
        return list(tensors_in([values for member in members if (values := stored_values(member))]))

    def _move_stored_aliases(self, units: list[Unit], stored: list[Tensor]) -> None:
        """An alias that a module has stored would lose its storage. It gets a mirror."""
        for weight in self._weights:
            if weight.unit not in units:
                continue
            for alias in stored:
                if (
                    _aliases_storage(alias, weight.unsharded_param)
                    and alias is not weight.unsharded_param
                ):
                    if type(alias) is WorkingView:
                        alias.__class__ = Tensor  # type: ignore[assignment]
                    values = (
                        weight.sharded_param.in_memory()
                        if weight.is_exact
                        else weight.unsharded_param.clone()
                    )
                    values = values.detach().contiguous()
                    start = values.storage_offset() + alias.storage_offset()
                    alias.data = values.as_strided(alias.shape, alias.stride(), start)

    def _run_transformed(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """torch.func hides its backward pass from our hooks, so the layers get whole copies."""
        slots = [s for s in self._all_slots if s.parameters.get(s.name) is s.weight.sharded_param]
        try:
            with outside_transforms():
                for slot in slots:
                    whole = slot.weight.sharded_param.materialize()
                    slot.parameters[slot.name] = whole.to(self._access.mesh.device)
            return forward(*args, **kwargs)
        finally:
            for slot in slots:
                slot.parameters[slot.name] = slot.weight.sharded_param

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An inner layer's hooks run outside its own call, and must see the true parameters.
        slots = self._slots
        if self._inner_owners and is_watched_by_user(self._inner_owners):
            slots = [
                s for s in slots if s.owner is self._module or not is_watched_by_user([s.owner])
            ]
        return self._run_with(slots, forward, args, kwargs)

    def _run_with(self, slots: list[_Slot], forward: Any, args: Any, kwargs: Any) -> Any:
        filled = []
        versions = [version_of(weight.shard) for weight in self._in_no_unit]
        try:
            for slot in slots:
                weight = slot.weight
                # A slot that holds something else was filled by an outer call, or by the user.
                if slot.parameters.get(slot.name) is weight.sharded_param and weight.is_attached:
                    working = weight.working_tensor()
                    slot.parameters[slot.name] = working = (
                        working.clone() if slot.copied else working
                    )
                    filled.append((slot, working, working.requires_grad))
            return forward(*args, **kwargs)
        finally:
            for slot, working, was_trainable in filled:
                if slot.parameters.get(slot.name) is working:
                    slot.parameters[slot.name] = slot.weight.sharded_param
                if working.requires_grad != was_trainable:
                    slot.weight.sharded_param.requires_grad_(working.requires_grad)
            for weight, version in zip(self._in_no_unit, versions, strict=True):
                if (
                    take_hint_of_write(weight.unsharded_param)
                    or version_of(weight.shard) != version
                ):
                    self._all_weights.written.add(weight)


class CompiledCallSite(CallSite):
    """Puts all the block's weights in place first, so that the compiler sees plain tensors alone.

    Each kind of training call runs eagerly for one step. If that used a weight outside its own
    layer, which takes a gather, it stays eager. So does a block with hooks inside.
    """

    def __init__(self, compile_block: Callable[[Any], Any], *args: Any) -> None:
        super().__init__(*args)
        self._compile = compile_block
        self._code = CodeWatch(self._module)
        self._first_steps: dict[object, float] = {}
        self._compiled: Callable[..., Any] | None = None

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_training = self._module.training and torch.is_grad_enabled()
        if not is_training or self._has_changed() or is_any_watched(self._members[1:]):
            return super()._run(forward, args, kwargs)
        kind = call_features(args, kwargs)
        if self._first_steps.setdefault(kind, self._scheduler.steps) < self._scheduler.steps:
            self._compiled = self._compiled or self._compile(forward)
            working = (weight.unsharded_param for weight in self._weights)
            around = self._all_weights.around_compiled
            with around(), letting_the_compiler_in(), with_attributes_in_place(working):
                return self._run_with(self._all_slots, self._compiled, args, kwargs)
        reads = self._access.reads
        output = super()._run(forward, args, kwargs)
        if self._access.reads != reads:
            self._first_steps[kind] = math.inf
        return output

    def _has_changed(self) -> bool:
        return self._code.has_changed() or not all(
            slot.parameters.get(slot.name) is slot.weight.sharded_param and slot.weight.is_attached
            for slot in self._all_slots
        )


def _made_by_call(result: Any, args: Any, kwargs: dict[str, Any]) -> Iterable[Tensor]:
    if type(result) is Tensor and not kwargs and len(args) == 1 and type(args[0]) is Tensor:
        return [result] if result.grad_fn is not None and result is not args[0] else []
    arguments = (*args, *kwargs.values())
    given = {id(v.local_activation() if isinstance(v, LazyTensor) else v) for v in arguments}
    return (t for t in tensors_in(result) if t.grad_fn is not None and id(t) not in given)


def _aliases_storage(tensor: Tensor, unsharded_param: Tensor) -> bool:
    if isinstance(tensor, LazyTensor) or is_sharded(tensor):
        return False
    with as_plain_tensors():
        return tensor.layout == torch.strided and storage_of(tensor) is storage_of(unsharded_param)


def _own_storage(output: Any, units: list[Unit]) -> Any:
    """Copy outputs that are views.

    A view of a weight loses its storage on release, and a write to any view drops its hooks.
    """

    def is_borrowed(tensor: Tensor) -> bool:
        if isinstance(tensor, LazyTensor):
            return False
        if tensor.requires_grad and is_view(tensor):
            return True
        return any(_aliases_storage(tensor, p) for unit in units for p in unit.unsharded_params)

    if not any(map(is_borrowed, tensors_in(output, objects=False))):
        return output
    return tree_map_only(Tensor, lambda t: t.clone() if is_borrowed(t) else t, output)
