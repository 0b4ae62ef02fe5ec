"""Stacked experts, of which each peer holds and computes some. All peers see all tokens."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.modules.forwards import CodeWatch
from lightning_sharded.modules.hooks import is_any_watched
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.parallel.tensor.collectives import (
    CopyOperand,
    GatherFromTensorParallel,
    Peers,
    ReduceFromTensorParallel,
    ScatterOperand,
    ScatterToTensorParallel,
)
from lightning_sharded.parallel.tensor.experts import (
    argument_names,
    expert_count,
    signature_order,
    stacked_weights,
    stored_counts,
)
from lightning_sharded.parallel.tensor.layers.region import copy_to_peers
from lightning_sharded.parallel.tensor.layers.upstream import SKIPS_ROUTES, can_skip_routes
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.upstream import is_transforming


class SplitExperts:
    """Goes around the forward of a module with stacked experts. Make it before they are cut."""

    def __init__(self, module: nn.Module, peers: Peers) -> None:
        self._module, self._peers, self._count = module, peers, expert_count(module)
        self._cut = Cut(0, (self._count,))
        ((self._first, self._own_count),) = self._cut.spans(peers.rank, peers.size)
        self._stacked, self._stored_counts = stacked_weights(module), stored_counts(module)
        self._names, self._signature = argument_names(module), inspect.signature(module.forward)
        self._order = signature_order(module)
        self._inner, self._code = list(module.modules())[1:], CodeWatch(module)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the module's whole result. A call of an unknown kind gathers the experts."""
        if is_transforming():  # The layer has its whole weights then.
            return forward(*args, **kwargs)
        given = self._signature.bind(*args, **kwargs).arguments
        values = [given.get(name) for name in self._names]
        if not self._is_known_call(values):
            with _replaced(self._whole_weights()):
                return forward(*args, **kwargs)

        def run(*tensors: Tensor) -> Any:
            return self._run_own_experts(forward, [tensors[i] for i in self._order])

        compute = self._grouped if len(values) == 1 else self._routed
        return compute(run, *[materialized(value) for value in values if value is not None])

    def _is_known_call(self, values: list[Any]) -> bool:
        if not torch.compiler.is_compiling() and (
            self._code.has_changed() or is_any_watched(self._inner)
        ):
            return False
        if not parameter_slots(self._module).keys() >= set(self._stacked):  # as after pruning
            return False
        if not all(isinstance(value, Tensor) and value.ndim == 2 for value in values):
            return False
        if len(values) == 1:
            return len(values[0]) % self._count == 0 and self._count % self._peers.size == 0
        return are_routes(*values)

    def _grouped(self, run: Any, tokens: Tensor) -> Any:
        rows = Cut(0, (len(tokens),))
        own = ScatterToTensorParallel.apply(tokens, rows, self._peers)
        return GatherFromTensorParallel.apply(run(own), rows, self._peers)

    def _routed(self, run: Any, tokens: Tensor, indices: Tensor, weights: Tensor) -> Any:
        tokens, weights = (copy_to_peers(tensor, self._peers) for tensor in (tokens, weights))
        indices = indices - self._first
        is_own = (indices >= 0) & (indices < self._own_count)
        weights = weights.masked_fill(~is_own, 0)
        if can_skip_routes(self._module):  # The host then need not wait for the routes' number.
            with _replaced([(vars(self._module), SKIPS_ROUTES, True)]):
                terms = run(tokens, indices.masked_fill(~is_own, self._own_count), weights)
        else:
            indices = indices.masked_fill(~is_own, 0)
            # A rank whose experts get no token must still run backward, so one route always stays.
            is_own[0, 0] = True
            rows, choices = is_own.nonzero(as_tuple=True)
            own = run(tokens[rows], indices[rows, choices, None], weights[rows, choices, None])
            terms = own.new_zeros(len(tokens), *own.shape[1:]).index_add(0, rows, own)
        return ReduceFromTensorParallel.apply(terms.clone(), self._peers)

    def _run_own_experts(self, forward: Any, arguments: list[Tensor]) -> Any:
        counts = [(vars(owner), name, self._own_count) for owner, name in self._stored_counts]
        if self._module.training:
            self._peers.randomness.separate(arguments[0].device)
        try:
            with _replaced([*counts, *self._own_weights()]):
                return forward(*arguments)
        finally:
            self._peers.randomness.share()

    def _own_weights(self) -> Iterator["Replacement"]:
        """For the parameters that are not cut, such as a norm with a row for each expert."""
        for owner in (self._module, *self._inner):
            slots = parameter_slots(owner)
            for name, weight in slots.items():
                is_stacked = owner is self._module and name in self._stacked
                if weight is None or (is_stacked and len(weight) != self._count):
                    continue
                whole = materialized(weight)
                if whole.shape[:1] == (self._count,):
                    yield slots, name, ScatterOperand.apply(whole, self._cut, self._peers)
                else:
                    yield slots, name, CopyOperand.apply(whole, self._peers)

    def _whole_weights(self) -> list["Replacement"]:
        slots: dict[str, Any] = parameter_slots(self._module)
        return [
            (slots, name, GatherFromTensorParallel.apply(slots[name], self._cut, self._peers))
            for name in self._stacked
            if name in slots and len(slots[name]) != self._count
        ]


def are_routes(tokens: Tensor, indices: Tensor, weights: Tensor) -> bool:
    """Whether these matrices give each token some experts, and a weight for each of those."""
    has_types = indices.dtype in (torch.int32, torch.int64) and weights.is_floating_point()
    has_shapes = indices.shape == weights.shape and len(indices) == len(tokens)
    return has_types and has_shapes and indices.numel() > 0


Replacement = tuple[dict[str, Any], str, Any]  # a dict, a key in it, and the value for a while


@contextlib.contextmanager
def _replaced(replacements: list[Replacement]) -> Iterator[None]:
    before = [(holder, name, holder[name]) for holder, name, _ in replacements]
    try:
        for holder, name, value in replacements:
            holder[name] = value
        yield
    finally:
        for holder, name, value in before:
            holder[name] = value
