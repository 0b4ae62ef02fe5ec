"""An activation that stays split among the peers, and that any code can take for the whole."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.parallel.tensor.activations.gather import GatherInOrder, divert_gradient
from lightning_sharded.parallel.tensor.activations.upstream import unchecked_apply
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScatterToTensorParallel,
)
from lightning_sharded.tensors.cuts import Cut, gather_parts
from lightning_sharded.tensors.lazy import METADATA, LazyTensor, materialized
from lightning_sharded.tensors.rules import Rule, Rules
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    is_in_function_forward,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
    version_of,
)

_GIVE_OUT_MEMORY = ("data", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__")
_CHANGE_FLAGS = ("requires_grad", "requires_grad_", "detach_")

SEQUENCE = (list, tuple)
V = TypeVar("V")
REGISTERED_RULES = Rules()
"""How to compute on the parts. A rule returns None where it cannot."""


class Origin(NamedTuple):
    """For a view: the tensor that it is of, and the call that takes it."""

    base: "SplitTensor"
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None  # among the results, if the call has several
    grad_enabled: bool

    def take(self, whole: Tensor) -> Tensor:
        """Return the same view of the base's whole tensor."""
        with torch.set_grad_enabled(self.grad_enabled):
            view = self.func(whole, *self.args, **self.kwargs)
        taken: Tensor = view if self.position is None else view[self.position]
        return taken


class SplitTensor(LazyTensor):
    """What has no rule gathers the whole tensor, once, and is then exactly what one device does.

    The rules compute on `part`, past this tensor. Its own place in autograd's graph serves custom
    Functions, which take their inputs as they come. Until the whole tensor is written to, all
    gradient passes through `part`, so that is where hooks and `autograd.grad` look for it.
    """

    part: Tensor
    cut: Cut
    peers: Peers
    is_logits = False
    origin: Origin | None = None
    _base: "SplitTensor | None" = None  # for a view, the first tensor along its origins
    _views: list["weakref.ref[SplitTensor]"] | None = None
    _node: Any = None
    _whole: Tensor | None = None
    _whole_version = _linked_version = 0
    _is_exposed = False  # to writes that leave no trace
    _is_rerouted = False
    has_gaps = False  # For a view that lacks the end of the last rank's part, and no other's.
    _retained: Tensor | None = None
    # For a view: the gradient of its whole tensor, on the way to its part.
    _diverted: list[Tensor] | None = None

    @override
    def local_activation(self) -> Tensor:
        return self.part

    @override
    def materialize(self) -> Tensor:
        if self._was_rerouted():
            self._start_anew()
        elif self._whole is None:
            with torch.enable_grad():  # A later use may need the gradient.
                self._whole = self._gather() if self.origin is None else self._take_view()
            self._whole_version = self._linked_version = _writes_to(self._whole)
        assert self._whole is not None
        return self._whole

    def _start_anew(self) -> None:
        """After a custom Function has returned this tensor, the graph leads through itself."""
        with as_plain_tensors(), torch.enable_grad():
            self._whole, self._node = self.clone(), self.grad_fn
        self._whole_version = self._linked_version = _writes_to(self._whole)
        self.origin = self._base = None
        self._is_exposed = self._is_rerouted = True

    def _take_view(self) -> Tensor:
        assert self.origin is not None
        view = self.origin.take(self.origin.base.materialize())
        if self._diverted is not None and view.grad_fn is not None and self._graph_has_part():
            if view is self.origin.base.materialize():
                view = view.view_as(view)
            divert_gradient(view, self._diverted)
        return view

    @property
    def root(self) -> "SplitTensor":
        """The tensor that this one is a view of, through any number of views, or itself."""
        return self if self._base is None else self._base

    def has_current_part(self) -> bool:
        """Whether `part` still has the values and the history of this tensor."""
        with as_plain_tensors():
            return self._has_current_part()

    def _has_current_part(self) -> bool:
        root = self.root
        if root._is_exposed or self.grad_fn is not self._node or root.grad_fn is not root._node:
            return False
        whole = root._whole
        return whole is None or (not whole.is_inference() and not root._was_written())

    def is_split_among(self, peers: Peers) -> bool:
        """Whether these ranks have its parts, and those are current."""
        return self.peers.group is peers.group and self.has_current_part()

    def differs_from(self, source: Tensor) -> bool:
        """Whether anything has written to this tensor, since it was split from `source`."""
        if self._whole is not None and self._whole.is_inference():  # Its writes are not counted.
            return not torch.equal(self._whole, source)
        return self._was_written() or _writes_to(self.part) > 0

    def _was_written(self) -> bool:
        return self._whole is not None and _writes_to(self._whole) != self._whole_version

    def _graph_has_part(self) -> bool:
        """Whether all of this tensor's gradient passes through its part."""
        root = self.root
        is_rerouted = root._is_rerouted or root._was_rerouted() or self._was_rerouted()
        return self.part.requires_grad and not is_rerouted and not root._was_written()

    def _passes_through_itself(self) -> bool:
        return self._was_rerouted() or (self._is_rerouted and not self._was_written())

    def _was_rerouted(self) -> bool:
        """An autograd.Function that returns this tensor gives it a history that `part` lacks."""
        with as_plain_tensors():
            return self.grad_fn is not self._node

    def expose(self) -> Tensor:
        """Gather and return the whole tensor, which alone counts from now on. A collective."""
        self.root._is_exposed = True
        return self.materialize()

    def view_from(self, origin: Origin, part: Tensor, cut: Cut) -> Tensor:
        """Return the view that `origin` takes of this tensor, of which `part` is this rank's."""
        root = self.root
        if root._whole is not None:
            return origin.take(self.materialize())
        view = make_split(part, cut, self.peers, self.is_logits)
        view.origin, view._base, view.has_gaps = origin, root, self.has_gaps
        if root._views is None:
            root._views = []
        root._views.append(weakref.ref(view))
        return view

    def on_meta(self) -> Tensor:
        """Return a tensor with no values that lies in memory as the whole one would."""
        if self.origin is not None:
            return self.origin.take(self.origin.base.on_meta())
        return torch.empty_permuted(
            self.shape, self.part.dim_order(), dtype=self.dtype, device="meta"
        )

    def _live_views(self) -> list["SplitTensor"]:
        return [view for reference in self._views or () if (view := reference()) is not None]

    def may_write_part(self) -> bool:
        """Whether a write to `part` is enough, since nothing has gathered the whole tensor."""
        return self.root._whole is None

    def follow_write(self) -> None:
        """After a write in place, make the graph lead from each alias to the new values."""
        root = self.root
        if root._whole is not None:
            root._linked_version = _writes_to(root._whole)
        if not torch.is_grad_enabled() or is_traced(self.part):
            return
        for split in (root, *root._live_views()):
            if not split._was_rerouted():
                values = split.part if root._whole is None else split.materialize()
                if values.requires_grad:
                    split.link_to(values)

    def link_to(self, values: Tensor) -> None:
        """Send this tensor's gradient to `values`, which are its part or its whole tensor."""
        with as_plain_tensors():
            self._node = _Relink.apply(self, values).grad_fn

    def _follow_write_to_whole(self) -> None:
        root = self.root
        if root._whole is None or _writes_to(root._whole) == root._linked_version:
            return
        if is_in_function_forward() and root._whole.requires_grad:
            raise RuntimeError(
                "A custom autograd.Function got a split activation that was written to through a "
                "slice. Pass it `x.clone()`."
            )
        self.follow_write()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        """Register a hook that gets the whole gradient, also that of uses before this call."""
        if self._passes_through_itself():
            with as_plain_tensors():
                return super().register_hook(hook)
        if not self._graph_has_part():
            return self.expose().register_hook(hook)
        cut, peers = self.cut, self.peers

        def on_part(grad: Tensor | None) -> Tensor | None:
            if grad is None:  # Only other views of the same tensor were used.
                return None
            peers.barrier(Label.SPLIT_ACTIVATION, even_in_step=True)
            changed = hook(gather_parts(grad, cut, peers.group, peers.order))
            return None if changed is None else cut.part(changed, peers.rank, peers.size)

        return self.part.register_hook(on_part)

    @override
    def retain_grad(self) -> None:
        reference = weakref.ref(self)

        def keep(grad: Tensor) -> None:
            if (split := reference()) is not None:
                split._retained = grad if split._retained is None else split._retained + grad

        self.register_hook(keep)

    def _announce_gather(self) -> None:
        self.peers.lazy_gathers += 1
        if not is_traced(self.part):
            self.peers.barrier(Label.SPLIT_ACTIVATION, even_in_step=True)

    def _gather(self) -> Tensor:
        self._announce_gather()
        self.peers.on_gather(self)
        if self.is_logits and self.part.requires_grad:
            warnings.warn(
                "split_logits=True saves nothing here: a training step uses the logits for "
                "something other than cross-entropy with class indices, so they are gathered.",
                SlowPathWarning,
                stacklevel=2,
            )
        views = [] if is_traced(self.part) else self._live_views()
        for view in views:
            view._diverted = []
        routes = [(view._diverted, view.cut) for view in views]
        parts = [view.part for view in views]
        whole: Tensor = GatherInOrder.apply(self.part, self.cut, self.peers, routes, *parts)
        return whole

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, rule = kwargs or {}, _rule_for(func)
        with as_plain_tensors():
            if rule is _of_metadata:
                return _of_metadata(func, args, kwargs)
            is_usual = args and kwargs.get("out") is None
            if rule is not None and is_usual and _suit_a_rule((*args, *kwargs.values())):
                if (result := rule(func, args, kwargs)) is not None:
                    return result
        return _on_whole(func, called_name(func), args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached past `__torch_function__`. Autograd has then recorded this tensor itself."""
        args, kwargs = tree_map_only(SplitTensor, SplitTensor._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        if self._whole is not None:
            return self._whole.detach()
        if self.origin is not None:
            return self.origin.take(self.origin.base._values()).detach()
        self._announce_gather()
        whole: Tensor = GatherInOrder.apply(self.part.detach(), self.cut, self.peers, [])
        return whole


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def register_rules(rules: Rules) -> None:
    """Have every SplitTensor follow these rules too."""
    REGISTERED_RULES.update(rules)
    _rule_for.cache_clear()


@functools.lru_cache(maxsize=1024)
def _rule_for(func: Any) -> Rule | None:
    name = called_name(func)
    if name in METADATA and func.__name__ != "__set__":
        return _of_metadata
    # Rules go by name, and another library's function may have the same one.
    module = getattr(func, "__module__", None) or "torch"
    return REGISTERED_RULES.get(name) if module in _RULED_MODULES else None


def _of_metadata(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It gathers nothing. But the whole tensor, once there, may have a new shape or flag."""
    if args and (split := args[0])._whole is not None and split.grad_fn is split._node:
        args = (split._whole, *args[1:])
    return func(*args, **kwargs)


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
        elif isinstance(value, SEQUENCE) and not _suit_a_rule(value, found):
            return False
    return True


_RULED_MODULES = frozenset(
    "torch torch._tensor torch._C._nn torch._C._linalg torch.functional torch.nn.functional".split()
)


def _on_whole(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.autograd.grad:
        return _gradients(*args, **kwargs)
    if name == "grad" and func.__name__ == "__get__":
        whole = args[0]._whole
        return whole.grad if whole is not None and whole.is_leaf else args[0]._retained
    splits = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, SplitTensor)]
    for split in splits:
        split.peers.last_gathered_for = name
        split._follow_write_to_whole()
    if name in _GIVE_OUT_MEMORY or name in _CHANGE_FLAGS or func.__name__ == "__set__":
        splits[0].expose()
    args, kwargs = made_whole((args, kwargs))
    result = func(*args, **kwargs)
    if name in _CHANGE_FLAGS and args[0].requires_grad and not is_traced(args[0]):
        with torch.enable_grad():  # A custom Function must find the new leaf.
            splits[0].link_to(args[0])
    if not is_in_function_forward():
        for split in splits:
            split._follow_write_to_whole()
    return result


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    by_part = [isinstance(x, SplitTensor) and x._graph_has_part() for x in inputs]
    leaves = [x.part if own else _in_graph(x) for x, own in zip(inputs, by_part, strict=True)]
    grads = torch.autograd.grad(made_whole(outputs), leaves, **made_whole(options))
    return tuple(
        GatherFromTensorParallel.apply(grad, x.cut, x.peers) if own and grad is not None else grad
        for x, own, grad in zip(inputs, by_part, grads, strict=True)
    )


def _in_graph(value: Any) -> Any:
    """What stands for an input of `autograd.grad` whose gradient does not pass through a part."""
    if isinstance(value, SplitTensor) and value._passes_through_itself():
        with as_plain_tensors():
            return torch.autograd.graph.get_gradient_edge(value)
    return made_whole(value)


def _without_storage(part: Tensor, cut: Cut, peers: Peers) -> SplitTensor:
    shape = [*part.shape]
    shape[cut.dim] = sum(cut.sections)
    split = tensor_without_storage(SplitTensor, shape, part.dtype, part.device)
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


class _Relink(torch.autograd.Function):
    """`values` are the part or the whole."""

    @staticmethod
    def forward(ctx: Any, split: SplitTensor, values: Tensor) -> SplitTensor:
        ctx.place = (split.cut, split.peers) if values is split.part else None
        ctx.mark_dirty(split)
        return split

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ScatterToTensorParallel.apply(
            materialized(grad), *ctx.place
        ) if ctx.place else materialized(grad)


# This runs for each operation in a split block, where `apply`'s own checks would double its cost.
_wrap_part = unchecked_apply(_WrapPart)


def make_split(part: Tensor, cut: Cut, peers: Peers, is_logits: bool = False) -> SplitTensor:
    """Return the SplitTensor of which this rank has `part`. `cut.dim` counts from the end."""
    is_tracked = part.requires_grad and torch.is_grad_enabled()
    if is_tracked and (type(part) is Tensor or not is_traced(part)):
        split: SplitTensor = _wrap_part(part, (cut, peers))
    else:
        split = _without_storage(part, cut, peers)
    if is_logits:
        split.is_logits = True
    return split


def made_whole(value: V) -> V:
    """Return nested containers with each SplitTensor gathered. All peers must call it."""
    if not any(isinstance(leaf, SplitTensor) for leaf in tree_leaves(value)):
        return value
    whole: V = tree_map_only(SplitTensor, SplitTensor.materialize, value)
    return whole
