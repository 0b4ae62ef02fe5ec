"""Putting working weights on a module for as long as its forward runs."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.engines.sharded.backward import Backward
from lightning_sharded.engines.sharded.reader import Reader
from lightning_sharded.engines.sharded.traffic import Traffic
from lightning_sharded.engines.sharded.unit import Unit, Weight
from lightning_sharded.forwards import PartialTensor, call_features, stored_values, tensors_in
from lightning_sharded.inflight.lockstep import Need
from lightning_sharded.shards import is_sharded
from lightning_sharded.upstream import (
    current_backward,
    is_view,
    parameter_slots,
    tree_map_only,
    version_of,
)


class _Slot(NamedTuple):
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
        weights: Mapping[int, Weight],
        split_layers: Collection[nn.Module],
        traffic: Traffic,
        backward: Backward,
        reader: Reader,
    ) -> None:
        self._members = members
        self._traffic, self._backward, self._reader = traffic, backward, reader
        slots = [
            (member, _Slot(parameter_slots(member), name, weights[id(p)], _is_recurrent(member)))
            for member in members
            for name, p in parameter_slots(member).items()
            if p is not None
        ]
        self._units = list(dict.fromkeys(s.weight.unit for _, s in slots if s.weight.unit))
        # A split or rounded weight suits only its own layer. Others go on seeing the true one.
        usable = [(owner, s) for owner, s in slots if s.weight.cut is None or owner in split_layers]
        self._slots = [s for owner, s in usable if owner is module or _is_exact(s.weight)]
        self._module, self._all_slots = module, [slot for _, slot in usable]
        self._backward_needs_weights = type(module).forward is not nn.Embedding.forward

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A CompiledCallSite around this one has done it all.
            return forward(*args, **kwargs)
        self._reader.views.carry_back()
        units = [unit for unit in self._units if not unit.callers]
        if not units:
            output = self._run(forward, args, kwargs)
            # A loss on features that a hook captured enters the outer call here.
            if self._units and torch.is_grad_enabled():
                inner = _made_by_call(output, args, kwargs)
                self._backward.add_entries(self._units[0].visit, inner)
            return output
        recomputing = current_backward() != -1
        visit = self._backward.begin_visit(units, self._backward_needs_weights)
        for unit in units:
            unit.callers += 1
            unit.visit = visit
        try:
            for unit in units:
                self._traffic.fetch(unit, Need.GATHER_FOR_BACKWARD if recomputing else Need.GATHER)
            if recomputing:
                self._backward.keep_for_backward(units)
            versions = [[version_of(p) for p in unit.at_work] for unit in units]
            output = _own_storage(self._run(forward, args, kwargs), units)
            for unit, before in zip(units, versions, strict=True):
                unit.keep_writes(before)
        finally:
            for unit in units:
                unit.callers -= 1
        self._traffic.after_use()
        self._backward.end_visit(visit)
        if torch.is_grad_enabled():  # Backward may also enter by a stored auxiliary loss.
            stored = [stored_values(member) for member in self._members]
            self._backward.add_entries(visit, _made_by_call([output, stored], args, kwargs))
        return output

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._run_with(self._slots, forward, args, kwargs)

    def _run_with(self, slots: list[_Slot], forward: Any, args: Any, kwargs: Any) -> Any:
        # A slot that holds something else was filled by an outer call, or replaced by the user.
        slots = [s for s in slots if s.parameters.get(s.name) is s.weight.at_rest]
        try:
            for slot in slots:
                working = self._reader.working_tensor(slot.weight)
                slot.parameters[slot.name] = working.clone() if slot.copied else working
            return forward(*args, **kwargs)
        finally:
            for slot in slots:
                slot.parameters[slot.name] = slot.weight.at_rest


class CompiledCallSite(CallSite):
    """Puts all the block's weights in place first, so that the compiler sees plain tensors alone.

    Each kind of training call runs eagerly for one step. If that used a weight outside its own
    layer, which takes a gather, it stays eager.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._first_steps: dict[object, float] = {}
        self._compiled: Callable[..., Any] | None = None

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (self._module.training and torch.is_grad_enabled()):
            return super()._run(forward, args, kwargs)
        kind = call_features(args, kwargs)
        if self._first_steps.setdefault(kind, self._traffic.steps) < self._traffic.steps:
            self._compiled = self._compiled or torch.compile(forward)
            args, kwargs = tree_map_only(PartialTensor, lambda t: t.whole(), (args, kwargs))
            return self._run_with(self._all_slots, self._compiled, args, kwargs)
        reads = self._reader.reads
        output = super()._run(forward, args, kwargs)
        if self._reader.reads != reads:
            self._first_steps[kind] = math.inf
        return output


def _made_by_call(result: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    given = {id(v.part if isinstance(v, PartialTensor) else v) for v in (*args, *kwargs.values())}
    return (t for t in tensors_in(result) if t.grad_fn is not None and id(t) not in given)


def _is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase)


def _is_exact(weight: Weight) -> bool:
    return weight.cut is None and not (weight.unit and weight.unit.lowers_precision)


def _own_storage(output: Any, units: list[Unit]) -> Any:
    """Copy outputs that are views.

    A view of a weight loses its storage on release, and a write to any view drops its hooks.
    """

    def is_borrowed(tensor: Tensor) -> bool:
        if isinstance(tensor, PartialTensor):
            return False
        if tensor.requires_grad and is_view(tensor):
            return True
        if tensor.layout != torch.strided or is_sharded(tensor):
            return False
        storage = tensor.untyped_storage()
        return any(storage is p.untyped_storage() for unit in units for p in unit.at_work)

    if not any(map(is_borrowed, tensors_in(output, objects=False))):
        return output
    return tree_map_only(Tensor, lambda t: t.clone() if is_borrowed(t) else t, output)
