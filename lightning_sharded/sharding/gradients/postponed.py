"""Gradients whose mean over the ranks waits for the end of an accumulation window.

Until then `.grad` holds only a part of the sum. It lacks the other replicas' terms, and all that a
unit keeps unreduced. So the user's code never gets it: asking for such a `.grad` first completes
it on all ranks, and from then until the window ends it is reduced in each pass.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.layout import Role
from lightning_sharded.sharding.units.unit import add_gradient
from lightning_sharded.sharding.weights.weight import Weight, Weights
from lightning_sharded.tensors.cuts import chunk_span
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of
from lightning_sharded.tensors.whole.reads import DeferredGradReduction, Mean, mean_on_device

T = TypeVar("T")


def those_that_fit(sizes: Mapping[T, int], room: int) -> Iterator[T]:
    """Yield, in order, each gradient for which the ones before it have left enough bytes."""
    for gradient, size in sizes.items():
        if size <= room:
            room -= size
            yield gradient


class PostponedGradients:
    """Follows one model's backward passes. All ranks must call each method.

    Args:
        is_shared: Whether tensor-parallel peers average a parameter's gradient in each pass.
    """

    def __init__(self, weights: Weights, is_shared: Callable[[Tensor], bool]) -> None:
        self._weights, self._access, self._is_shared = weights, weights.access, is_shared
        self._mesh = weights.access.mesh
        self._waiting: dict[Weight, Tensor] = {}  # between passes, with the `.grad` of each
        self._keeps: set[Weight] = set()  # the whole gradient, with no reduce-scatter
        self._in_pass: list[Weight] = []  # those that the pass in progress postpones
        self._from_earlier_passes: list[Weight] = []
        self.is_in_window = False  # Unlike `_waiting`, only all ranks together change it.

    def begin_pass(self, postpones: bool, excluded: Collection[Tensor]) -> set[Tensor]:
        """Start a pass after a barrier, and return the parameters that it need not average.

        Args:
            postpones: Whether another pass follows before the gradients are used.
            excluded: Parameters for which this pass must have its own complete gradient.
        """
        if not (postpones or self.is_in_window):
            return set()
        with as_plain_tensors():
            for weight in list(self._waiting):
                if weight.sharded_param in excluded or not weight.sharded_param.requires_grad:
                    self._complete(weight, mean_on_device)
            for weight, grad in self._waiting.items():
                if weight.sharded_param.grad is not grad:  # It was deleted.
                    weight.take_unreduced()
            waiting, self._waiting = self._waiting, {}
            self._access.deferred.clear()
            self._in_pass = self._choose(waiting, excluded) if postpones else []
        for weight in self._in_pass:
            if weight.unit is not None and weight in self._keeps:
                weight.unit.kept.add(weight.position)
        self.is_in_window |= bool(self._in_pass)
        self._from_earlier_passes = list(waiting)
        return {weight.sharded_param for weight in self._in_pass}

    def _choose(self, waiting: Collection[Weight], excluded: Collection[Tensor]) -> list[Weight]:
        """The user may hold a gradient that is already there, so only new ones can wait."""
        candidates = [
            weight
            for weight in self._weights.all
            if weight.sharded_param.requires_grad
            and (weight in waiting or weight.sharded_param.grad is None)
            and not (weight.sharded_param in excluded or self._is_shared(weight.sharded_param))
        ]
        self._keeps = {weight for weight in waiting if weight in self._keeps}
        room = self._weights.scheduler.room_for_gradients - sum(map(self._size, self._keeps))
        new = (w for w in candidates if w.unit is not None and w not in self._keeps)
        self._keeps.update(those_that_fit({weight: self._size(weight) for weight in new}, room))
        if self._mesh.layout.replicas > 1:
            return candidates
        if not self._keeps or self._mesh.gradient_average.size == 1:
            return []
        return [weight for weight in candidates if weight.unit is None or weight in self._keeps]

    def _size(self, weight: Weight) -> int:
        """In bytes, and alike on all ranks."""
        parts = 1 if weight.cut is None else self._mesh.tensor_parallel.size
        return weight.sharding.shape.numel() * max(4, weight.shard.element_size()) // parts

    def presence(self) -> list[bool]:
        """Return which of this pass's postponed gradients exist on this rank. It sends nothing."""
        with as_plain_tensors():
            return [
                w.sharded_param.grad is not None
                or w.unsharded_param.grad is not None
                or w.unreduced is not None
                for w in self._in_pass
            ]

    def end_pass(self, are_alike: bool) -> None:
        """Give each postponed gradient that any rank has a `.grad`, to be completed on demand."""
        present = self.presence()
        if present and not are_alike:
            everyones = gather_objects(present, self._mesh.gradient_average.control)
            present = [any(flags) for flags in zip(*everyones, strict=True)]
        with as_plain_tensors():
            for weight, is_present in zip(self._in_pass, present, strict=True):
                if is_present and weight.sharded_param.grad is None:
                    add_gradient(weight.sharded_param, torch.zeros_like(weight.shard))
        self.is_in_window = bool(self._in_pass)
        self._leave_pass(self._in_pass)

    def abandon_pass(self) -> None:
        """After an exception, leave what earlier passes found. It sends nothing."""
        self._leave_pass([*self._from_earlier_passes, *self._in_pass])

    def _leave_pass(self, waiting: list[Weight]) -> None:
        self._in_pass, self._from_earlier_passes = [], []
        with as_plain_tensors():
            for weight in waiting:
                if weight.unit is not None:
                    weight.unit.kept.clear()
                if (grad := weight.sharded_param.grad) is None:
                    weight.take_unreduced()
                    continue
                self._waiting[weight] = grad
                finish = partial(self._complete, weight)
                self._access.deferred[weight.gradient_key] = DeferredGradReduction(
                    finish, self._size(weight)
                )

    def complete_all(self) -> None:
        """End the window with no last backward pass. Call it after a barrier."""
        for weight in list(self._waiting):
            self._complete(weight, mean_on_device)
        self._access.deferred.clear()
        self.is_in_window = False

    def _complete(self, weight: Weight, mean: Mean) -> None:
        """A thread may run this, for a rank whose own code has not asked for the gradient."""
        mesh, role = self._mesh, weight.sharding.rows_over or Role.WEIGHT_SHARDS
        shards, replicas, device = mesh.axis(role), mesh.replicas_of(role), mesh.device
        with as_plain_tensors(), torch.inference_mode(False), torch.no_grad():
            shard = local_of(self._waiting.pop(weight))
            wide = torch.promote_types(shard.dtype, torch.float32)
            total = shard.to(device, wide, copy=True)
            if weight.unit is None:
                total = mean(total, shards)
            elif weight in self._keeps:
                own = weight.take_unreduced()
                if own is None:
                    own = torch.zeros(weight.unsharded_param.shape, dtype=wide, device=device)
                rows = chunk_span(len(own), shards.rank, shards.size)
                total += mean(own, shards).narrow(0, *rows)
            shard.copy_(total if replicas is None else mean(total, replicas))

    def unreduced(self, parameters: Collection[Tensor]) -> list[Tensor]:
        """Return the terms of these parameters' gradients that are not in their `.grad` yet."""
        terms = (weight.unreduced for weight in self._waiting if weight.sharded_param in parameters)
        return [term for term in terms if term is not None]
