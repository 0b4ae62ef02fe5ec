"""An activation that stays split among the peers, and that any code can take for the whole."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.cuts import Cut, gather_parts
from lightning_sharded.forwards import PartialTensor
from lightning_sharded.shards import WholeProxy
from lightning_sharded.tensor_parallel.collectives import GatherParts, Peers, TakePart
from lightning_sharded.upstream import (
    as_plain_tensors,
    called_name,
    is_in_function_forward,
    is_traced,
    make_without_storage,
    tree_leaves,
    tree_map_only,
    unchecked_apply,
    version_of,
)

_METADATA = frozenset(
    "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested "
    "is_sparse is_quantized size dim ndimension numel nelement element_size is_floating_point "
    "is_complex get_device _version __len__ __hash__".split()
)
_GIVE_OUT_MEMORY = ("data", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__")

SEQUENCE = (list, tuple)
V = TypeVar("V")
Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
RULES: dict[str, Rule] = {}
"""By function name, how to compute on the parts. A rule returns None where it cannot."""


class Origin(NamedTuple):
    """For a view: the tensor that it is of, and the call that takes it."""

    base: "Split"
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None  # among the results, if the call has several
    grad_enabled: bool
    hooks: tuple[Any, ...] = ()

    def take(self, whole: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.grad_enabled):
            view = self.func(whole, *self.args, **self.kwargs)
        view = view if self.position is None else view[self.position]
        for hook in self.hooks if view.requires_grad else ():
            view.register_hook(hook)
        return view


class Split(PartialTensor):
    """What has no rule gathers the whole tensor, once, and is then exactly what one device does.

    The rules compute on `part`, past this tensor. Its own place in autograd's graph serves custom
    Functions, which take their inputs as they come.
    """

    cut: Cut
    peers: Peers
    is_logits = False
    origin: Origin | None = None
    _base: "Split | None" = None  # for a view, the first tensor along its origins
    _views: list["weakref.ref[Split]"] | None = None
    _node: Any = None
    _whole: Tensor | None = None
    _whole_version = _linked_version = 0
    _is_exposed = False  # to writes that leave no trace
    _retained: Tensor | None = None

    def whole(self) -> Tensor:
        if self._was_rerouted():
            with as_plain_tensors():
                return self.clone()
        if self._whole is None:
            with torch.enable_grad():  # A later use may need the gradient.
                origin = self.origin
                self._whole = origin.take(origin.base.whole()) if origin else self._gather()
            self._whole_version = self._linked_version = _writes_to(self._whole)
        return self._whole

    @property
    def root(self) -> "Split":
        return self if self._base is None else self._base

    def has_current_part(self) -> bool:
        with as_plain_tensors():
            return self._has_current_part()

    def _has_current_part(self) -> bool:
        if self.grad_fn is not self._node:
            return False
        root = self if self._base is None else self._base
        whole = root._whole
        if root._is_exposed or whole is None:
            return not root._is_exposed
        return not whole.is_inference() and version_of(whole) == root._whole_version

    def _was_rerouted(self) -> bool:
        """An autograd.Function that returns this tensor gives it a history that `part` lacks."""
        with as_plain_tensors():
            return self.grad_fn is not self._node

    def expose(self) -> Tensor:
        """From now on, only the whole tensor counts."""
        self.root._is_exposed = True
        return self.whole()

    def note_view(self, view: "Split", origin: Origin) -> None:
        view.origin = origin
        view._base = root = self if self._base is None else self._base
        if root._views is None:
            root._views = []
        root._views.append(weakref.ref(view))

    def may_write_part(self) -> bool:
        return self.root._whole is None

    def follow_write(self) -> None:
        """After a write in place, the graph must lead from each alias to the new values."""
        root = self.root
        if root._whole is not None:
            root._linked_version = _writes_to(root._whole)
        if not torch.is_grad_enabled() or is_traced(self.part):
            return
        for split in (root, *(reference() for reference in root._views or ())):
            if split is not None and not split._was_rerouted():
                values = split.part if root._whole is None else split.whole()
                if values.requires_grad:
                    with as_plain_tensors():
                        split._node = _Relink.apply(split, values).grad_fn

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
        """On the part, which all gradient passes, also that of uses before this call."""
        if not self.has_current_part() or (self.origin and self._whole is not None):
            return self.expose().register_hook(hook)
        cut, peers = self.cut, self.peers

        def on_part(grad: Tensor) -> Tensor | None:
            peers.meet(_GATHERING, even_in_step=True)
            changed = hook(gather_parts(grad, cut, peers.group))
            return None if changed is None else cut.part(changed, peers.rank, peers.size)

        if self.origin is not None:
            self.origin = self.origin._replace(hooks=(*self.origin.hooks, hook))
        return self.part.register_hook(on_part)

    def retain_grad(self) -> None:
        reference = weakref.ref(self)

        def keep(grad: Tensor) -> None:
            if (split := reference()) is not None:
                split._retained = grad if split._retained is None else split._retained + grad

        self.register_hook(keep)

    def _announce_gather(self) -> None:
        self.peers.lazy_gathers += 1
        if not is_traced(self.part):
            self.peers.meet(_GATHERING, even_in_step=True)

    def _gather(self) -> Tensor:
        self._announce_gather()
        if self.is_logits and self.part.requires_grad:
            warnings.warn(
                "split_logits=True saves nothing here: a training step uses the logits for "
                "something other than cross-entropy with class indices, so they are gathered.",
                stacklevel=2,
            )
        whole: Tensor = _GatherInOrder.apply(self.part, self.cut, self.peers)
        return whole

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, rule = kwargs or {}, _rule_for(func)
        with as_plain_tensors():
            if rule is _of_metadata:  # It holds even where the part is outdated.
                return func(*args, **kwargs)
            if rule is not None and args and _have_current_parts(args):
                if not kwargs or (
                    kwargs.get("out") is None and _have_current_parts(kwargs.values())
                ):
                    if (result := rule(func, args, kwargs)) is not None:
                        return result
        return _on_whole(func, called_name(func), args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached past `__torch_function__`. Autograd has then recorded this tensor itself."""
        args, kwargs = tree_map_only(Split, Split._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        if self._whole is not None:
            return self._whole.detach()
        if self.origin is not None:
            return self.origin.take(self.origin.base._values()).detach()
        self._announce_gather()
        whole: Tensor = _GatherInOrder.apply(self.part.detach(), self.cut, self.peers)
        return whole


_GATHERING = "a use of a split activation"


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


@functools.lru_cache(maxsize=1024)
def _rule_for(func: Any) -> Rule | None:
    name = called_name(func)
    if name in _METADATA and func.__name__ != "__set__":
        return _of_metadata
    # Rules go by name, and another library's function may have the same one.
    module = getattr(func, "__module__", None) or "torch"
    return RULES.get(name) if module in _RULED_MODULES else None


def _of_metadata(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _have_current_parts(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) is Split:
            if not value._has_current_part():
                return False
        elif isinstance(value, SEQUENCE) and not _have_current_parts(value):
            return False
    return True


_RULED_MODULES = frozenset(
    "torch torch._tensor torch._C._nn torch._C._linalg torch.functional torch.nn.functional".split()
)


def _on_whole(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.autograd.grad:
        return _gradients(*args, **kwargs)
    if name == "grad" and func.__name__ == "__get__":
        return args[0]._retained
    splits = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Split)]
    for split in splits:
        split.peers.last_gathered_for = name
        split._follow_write_to_whole()
    if name in _GIVE_OUT_MEMORY or func.__name__ == "__set__":
        splits[0].expose()
    args, kwargs = made_whole((args, kwargs))
    result = func(*args, **kwargs)
    for split in splits if not is_in_function_forward() else ():
        split._follow_write_to_whole()
    return result


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    by_part = [isinstance(x, Split) and x.has_current_part() for x in inputs]
    leaves = [x.part if own else made_whole(x) for x, own in zip(inputs, by_part, strict=True)]
    grads = torch.autograd.grad(made_whole(outputs), leaves, **made_whole(options))
    return tuple(
        GatherParts.apply(grad, x.cut, x.peers) if own and grad is not None else grad
        for x, own, grad in zip(inputs, by_part, grads, strict=True)
    )


class _GatherInOrder(GatherParts):
    """With its dimensions in memory as the part has them, so that `view` works where it would."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers) -> Tensor:
        whole = GatherParts.forward(ctx, part, cut, peers)
        if part.is_contiguous():
            return whole
        order = part.dim_order()
        ordered = torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device)
        return ordered.copy_(whole)


def _without_storage(part: Tensor, cut: Cut, peers: Peers) -> Split:
    shape = [*part.shape]
    shape[cut.dim] = sum(cut.sections)
    split = make_without_storage(Split, shape, dtype=part.dtype, device=part.device)
    split.part, split.cut, split.peers = part, cut, peers
    return split


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, place: tuple[Cut, Peers]) -> Split:
        ctx.place = place
        split = _without_storage(part, *place)
        split._node = ctx
        return split

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return TakePart.apply(as_whole(grad), *ctx.place), None


class _Relink(torch.autograd.Function):
    """`values` are the part or the whole."""

    @staticmethod
    def forward(ctx: Any, split: Split, values: Tensor) -> Split:
        ctx.place = (split.cut, split.peers) if values is split.part else None
        ctx.mark_dirty(split)
        return split

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, TakePart.apply(as_whole(grad), *ctx.place) if ctx.place else as_whole(grad)


# This runs for each operation in a split block, where `apply`'s own checks would double its cost.
_stand_for = unchecked_apply(_StandFor)


def stand_for_whole(part: Tensor, cut: Cut, peers: Peers, is_logits: bool = False) -> Tensor:
    """`cut.dim` counts from the end."""
    is_tracked = part.requires_grad and torch.is_grad_enabled()
    if is_tracked and (type(part) is Tensor or not is_traced(part)):
        split: Split = _stand_for(part, (cut, peers))
    else:
        split = _without_storage(part, cut, peers)
    if is_logits:
        split.is_logits = True
    return split


def as_whole(value: Tensor) -> Tensor:
    """A plain tensor, for our own autograd Functions."""
    if type(value) is Tensor:
        return value
    if isinstance(value, Split):
        return value.whole()
    if isinstance(value, WholeProxy):
        return value.as_plain()
    return value.full_tensor() if isinstance(value, DTensor) else value


def made_whole(value: V) -> V:
    if not any(isinstance(leaf, Split) for leaf in tree_leaves(value)):
        return value
    whole: V = tree_map_only(Split, Split.whole, value)
    return whole
