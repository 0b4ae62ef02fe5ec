"""An activation that stays split outside its block, and that any code can take for the whole."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.cuts import Cut, gather_parts
from lightning_sharded.forwards import PartialTensor
from lightning_sharded.tensor_parallel.collectives import GatherParts, Peers, TakePart
from lightning_sharded.upstream import (
    as_plain_tensors,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
    version_of,
)

_METADATA = frozenset(
    "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested "
    "is_sparse is_quantized size dim numel element_size is_floating_point is_complex is_contiguous "
    "get_device __len__ __hash__".split()
)

V = TypeVar("V")
Rule = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
RULES: dict[str, Rule] = {}
"""By function name, how to compute on the parts. A rule returns None where it cannot."""


class Split(PartialTensor):
    """What has no rule gathers the whole tensor, once, and is then exactly what one device does."""

    cut: Cut
    peers: Peers
    is_logits = False
    # For a view: the tensor that it is of, and how to take it. A write must reach both.
    origin: "tuple[Split, Callable[[Tensor], Tensor]] | None" = None
    _node: Any = None
    _whole: Tensor | None = None
    _whole_version = 0
    _is_exposed = False  # to writes that leave no trace
    _retained: Tensor | None = None

    def whole(self) -> Tensor:
        if self._was_rerouted():
            with as_plain_tensors():
                return self.clone()
        if self._whole is None:
            with torch.enable_grad():  # A later use may need the gradient.
                self._whole = (
                    self.origin[1](self.origin[0].whole()) if self.origin else self._gather()
                )
            self._whole_version = 0 if self._whole.is_inference() else version_of(self._whole)
        return self._whole

    def has_current_part(self) -> bool:
        if self._is_exposed or self._was_rerouted():
            return False
        if self.origin is not None:
            return self.origin[0].has_current_part()
        if self._whole is None:
            return True
        return not self._whole.is_inference() and version_of(self._whole) == self._whole_version

    def _was_rerouted(self) -> bool:
        """An autograd.Function that returns this tensor gives it a history that `part` lacks."""
        with as_plain_tensors():
            return self.grad_fn is not self._node

    def expose(self) -> Tensor:
        """From now on, only the whole tensor counts."""
        self._is_exposed = True
        if self.origin is not None:
            self.origin[0].expose()
        return self.whole()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        """On the part, which all gradient passes, also that of uses before this call."""
        if not self.has_current_part() or (self.origin and self._whole is not None):
            return self.expose().register_hook(hook)
        cut, peers = self.cut, self.peers

        def on_part(grad: Tensor) -> Tensor | None:
            changed = hook(gather_parts(grad, cut, peers.group))
            return None if changed is None else cut.part(changed, peers.rank, peers.size)

        self.origin = self.origin and (self.origin[0], _with_hook(self.origin[1], hook))
        return self.part.register_hook(on_part)

    def retain_grad(self) -> None:
        reference = weakref.ref(self)

        def keep(grad: Tensor) -> None:
            if (split := reference()) is not None:
                split._retained = grad if split._retained is None else split._retained + grad

        self.register_hook(keep)

    def _announce_gather(self) -> None:
        self.peers.lazy_gathers += 1
        self.peers.meet("a use of a split activation", even_in_step=True)

    def _gather(self) -> Tensor:
        self._announce_gather()
        if self.is_logits and self.part.requires_grad:
            warnings.warn(
                "split_logits=True saves nothing here: a training step uses the logits for "
                "something other than cross-entropy with class indices, so they are gathered.",
                stacklevel=2,
            )
        whole: Tensor = GatherParts.apply(self.part, self.cut, self.peers)
        return whole

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name in _METADATA:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name in ("data", "numpy", "data_ptr", "untyped_storage"):
            return func(args[0].expose(), *args[1:], **kwargs)
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if name == "grad":
            return args[0]._retained
        if name in RULES and args and not kwargs.get("inplace") and kwargs.get("out") is None:
            splits = [value for value in (*args, *kwargs.values()) if isinstance(value, Split)]
            if splits and all(split.has_current_part() for split in splits):
                if (result := RULES[name](func, args, kwargs)) is not None:
                    return result
        args, kwargs = made_whole((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached past `__torch_function__`. Autograd has then recorded this tensor itself."""
        args, kwargs = tree_map_only(Split, Split._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        if self._whole is None and self.origin is None:
            self._announce_gather()
            return gather_parts(self.part.detach(), self.cut, self.peers.group)
        return (self.origin[1](self.origin[0]._values()) if self.origin else self._whole).detach()  # type: ignore[union-attr]


def _with_hook(take: Callable[[Tensor], Tensor], hook: Any) -> Callable[[Tensor], Tensor]:
    def take_and_hook(whole: Tensor) -> Tensor:
        view = take(whole)
        view.register_hook(hook)
        return view

    return take_and_hook


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    by_part = [isinstance(x, Split) and x.has_current_part() for x in inputs]
    leaves = [x.part if own else made_whole(x) for x, own in zip(inputs, by_part, strict=True)]
    grads = torch.autograd.grad(made_whole(outputs), leaves, **made_whole(options))
    return tuple(
        GatherParts.apply(grad, x.cut, x.peers) if own and grad is not None else grad
        for x, own, grad in zip(inputs, by_part, grads, strict=True)
    )


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: Cut, peers: Peers) -> Split:
        ctx.cut, ctx.peers = cut, peers
        shape = list(part.shape)
        shape[cut.dim] = sum(cut.sections)
        return tensor_without_storage(Split, shape, part.dtype, part.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return TakePart.apply(grad, ctx.cut, ctx.peers), None, None


def stand_for_whole(part: Tensor, cut: Cut, peers: Peers, is_logits: bool = False) -> Tensor:
    """`cut.dim` counts from the end."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        whole: Tensor = GatherParts.apply(part, cut, peers)
        return whole
    split: Split = _StandFor.apply(part, cut, peers)
    split.part, split.cut, split.peers, split.is_logits = part, cut, peers, is_logits
    split._node = split.grad_fn
    return split


def as_whole(value: Tensor) -> Tensor:
    """An autograd.Function would not gather a tensor that only stands for the whole one."""
    if isinstance(value, Split):
        return value.whole()
    return value.full_tensor() if isinstance(value, DTensor) else value


def made_whole(value: V) -> V:
    if not any(isinstance(leaf, Split) for leaf in tree_leaves(value)):
        return value
    whole: V = tree_map_only(Split, Split.whole, value)
    return whole
