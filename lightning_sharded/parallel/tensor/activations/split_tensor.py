"""An activation that stays split among the peers, and that any code can take for the whole."""

import functools
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.parallel.tensor.activations.upstream import unchecked_apply
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScatterToTensorParallel,
)
from lightning_sharded.tensors.activation import (
    Convert,
    LazyActivation,
    Origin,
    Route,
    of_metadata,
    on_whole,
    writes_to,
)
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import METADATA, materialized
from lightning_sharded.tensors.rules import Rule, Rules, is_torchs
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    is_transforming,
    tensor_without_storage,
)
from lightning_sharded.tensors.whole.proxies import watch_assignments
from lightning_sharded.tensors.whole.upstream import ASSIGNMENT_KEYS

SEQUENCE = (list, tuple)
REGISTERED_RULES = Rules()
"""How to compute on the parts. A rule returns None where it cannot."""


class SplitTensor(LazyActivation):
    """What has no rule gathers the whole tensor, once, and is then exactly what one device does."""

    cut: Cut
    peers: Peers
    has_gaps = False  # For a view that lacks the end of the last rank's part, and no other's.
    scattered_from: weakref.ref[torch.UntypedStorage] | None = None  # at the entry of the blocks

    @override
    def make_whole(self, part: Tensor, routes: list[Route], *parts_of_views: Tensor) -> Tensor:
        arguments = part, self.cut, self.peers, (self.memory, routes), *parts_of_views
        if not self.memory:
            self._announce_gather(part)
        whole: Tensor = _GatherInOrder.apply(*arguments)
        return whole

    def _announce_gather(self, part: Tensor) -> None:
        self.peers.lazy_gathers += 1
        if is_traced(part):
            return
        self.peers.barrier(Label.SPLIT_ACTIVATION, even_in_step=True)
        if part is self.part:
            self.peers.on_gather(self)

    @override
    def conversions(self) -> tuple[Convert, Convert]:
        return partial(_gathered, self.cut, self.peers), partial(_scattered, self.cut, self.peers)

    @override
    def layout_on_meta(self) -> Tensor:
        order = self.part.dim_order()
        return torch.empty_permuted(self.shape, order, dtype=self.dtype, device="meta")

    @override
    def before_use(self, name: str) -> None:
        self.peers.last_gathered_for = name

    def is_split_among(self, peers: Peers) -> bool:
        """Whether these ranks have its parts, and those are current."""
        return self.peers.group is peers.group and self.has_current_part()

    def differs_from(self, source: Tensor, first_version: int) -> bool:
        """Whether anything has written to this tensor, since its part had this version."""
        if self._whole is not None and self._whole.is_inference():  # Its writes are not counted.
            return not torch.equal(self._whole, source)
        return self._was_written() or writes_to(self.part) > first_version

    def view_from(self, origin: Origin, part: Tensor, cut: Cut) -> Tensor:
        """Return the view that `origin` takes of this tensor, of which `part` is this rank's."""
        if not self.is_unbuilt():
            return origin.take(self.materialize())
        view = make_split(part, cut, self.peers)
        view.has_gaps = self.has_gaps
        self.adopt_view(view, origin)
        return view

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, rule, has_lazy_part = kwargs or {}, _rule_for(func), False
        with as_plain_tensors():
            if rule is of_metadata:
                return of_metadata(func, args, kwargs)
            is_usual = args and kwargs.get("out") is None and not is_transforming()
            if rule is not None and is_usual and _suit_a_rule((*args, *kwargs.values())):
                has_lazy_part = type(args[0]) is SplitTensor and isinstance(
                    args[0].part, LazyActivation
                )
                if not has_lazy_part and (result := rule(func, args, kwargs)) is not None:
                    return result
        # Such a part, as unbuilt logits are, has rules of its own, which must see the call.
        if rule is not None and has_lazy_part and (result := rule(func, args, kwargs)) is not None:
            return result
        return on_whole(func, called_name(func), args, kwargs)


def _gathered(cut: Cut, peers: Peers, grad: Tensor) -> Tensor:
    peers.barrier(Label.SPLIT_ACTIVATION, even_in_step=True)
    whole: Tensor = GatherFromTensorParallel.apply(grad, cut, peers)
    return whole


def _scattered(cut: Cut, peers: Peers, grad: Tensor) -> Tensor:
    part: Tensor = ScatterToTensorParallel.apply(grad, cut, peers)
    return part


class _GatherInOrder(GatherFromTensorParallel):
    """With its dimensions in memory as the part has them, so that `view` works where it would."""

    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers, given: Any, *_: Tensor) -> Tensor:  # type: ignore[override]
        memory, ctx.routes = given
        if memory:
            ctx.cut, ctx.peers = cut, peers
            kept: Tensor = memory[0].detach()
            return kept
        whole = GatherFromTensorParallel.forward(ctx, part, cut, peers)
        if part.is_contiguous():
            return whole
        order = part.dim_order()
        ordered = torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device)
        return ordered.copy_(whole)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        of_views = [route.take() for route in ctx.routes]
        return *GatherFromTensorParallel.backward(ctx, grad), None, *of_views


def register_rules(rules: Rules) -> None:
    """Have every SplitTensor follow these rules too."""
    REGISTERED_RULES.update(rules)
    _rule_for.cache_clear()
    watch_assignments()


@functools.lru_cache(maxsize=1024)
def _rule_for(func: Any) -> Rule | None:
    name = called_name(func)
    if name in METADATA and func.__name__ != "__set__":
        return of_metadata
    return REGISTERED_RULES.get(name) if is_torchs(func) else None


def _suit_a_rule(values: Iterable[Any], found: list[Peers] | None = None) -> bool:
    """Whether the SplitTensors among the values have current parts, on the same ranks."""
    found = [] if found is None else found
    for value in values:
        if type(value) is SplitTensor:
            found.append(peers := value.peers)
            if not (peers.has_rules and peers.group is found[0].group):
                return False
            if not value._has_current_part():
                return False
        elif isinstance(value, SEQUENCE):
            if not _suit_a_rule(value, found):
                return False
        elif isinstance(value, LazyActivation):
            return False
    return True


def _without_storage(part: Tensor, cut: Cut, peers: Peers) -> SplitTensor:
    shape = [*part.shape]
    shape[cut.dim] = sum(cut.sections)
    keys = None if is_traced(part) else ASSIGNMENT_KEYS
    split = tensor_without_storage(SplitTensor, shape, part.dtype, part.device, keys)
    split.part, split.cut, split.peers = part, cut, peers
    return split


class _WrapPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, place: tuple[Cut, Peers]) -> SplitTensor:
        ctx.place = place
        split = _without_storage(part, *place)
        split._node = ctx
        return split

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ScatterToTensorParallel.apply(materialized(grad), *ctx.place), None


# This runs for each operation in a split block, where `apply`'s own checks would double its cost.
_wrap_part = unchecked_apply(_WrapPart)


def make_split(part: Tensor, cut: Cut, peers: Peers) -> SplitTensor:
    """Return the SplitTensor of which this rank has `part`. `cut.dim` counts from the end."""
    is_tracked = part.requires_grad and torch.is_grad_enabled()
    if is_tracked and (type(part) is Tensor or not is_traced(part)):
        split: SplitTensor = _wrap_part(part, (cut, peers))
    else:
        split = _without_storage(part, cut, peers)
    return split
