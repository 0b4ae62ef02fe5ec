"""An activation whose whole tensor is made only when code needs it.

Subclasses have rules for the operations that can do without the whole tensor. This module does the
rest, so that any other code gets exactly what one device gives it:

- An operation with no rule makes the whole tensor, once. That of a view is a real view of its
  base's, so a write to one reaches the other.
- The rules compute on `part`, past the activation itself. Until the whole tensor is written to,
  all gradient passes through `part`, so that is where hooks and `autograd.grad` look for it.
- The activation's own place in autograd's graph serves custom Functions, which take their inputs
  as they come. After a write, that place is linked to the new values.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    is_in_function_forward,
    is_transforming,
    outside_transforms,
    tree_leaves,
    tree_map_only,
    version_of,
)

_GIVE_OUT_MEMORY = ("data", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__")
_CHANGE_FLAGS = ("requires_grad", "requires_grad_", "detach_")
_FABRICS_WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")

V = TypeVar("V")
Convert = Callable[[Tensor], Tensor]


class Origin(NamedTuple):
    """For a view: the tensor that it is of, and the call that takes it."""

    base: "LazyActivation"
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


class Route(NamedTuple):
    """The way by which the gradient of a view's whole tensor reaches that view's part."""

    diverted: list[Tensor]
    to_part: Convert

    def take(self) -> Tensor | None:
        """Return the gradient of the view's part, if the view's whole tensor got one."""
        return self.to_part(self.diverted.pop()) if self.diverted else None


class LazyActivation(LazyTensor):
    """The base of split activations and of logits. The module's docstring says how it works."""

    part: Tensor
    origin: Origin | None = None
    memory: Sequence[Tensor] = ()  # the values that `make_whole` must use, once there are any
    _base: Any = None  # for a view, the first tensor along its origins
    _views: list[weakref.ref[Any]] | None = None
    _node: Any = None
    _whole: Tensor | None = None
    _whole_version = _linked_version = 0
    _is_exposed = False  # to writes that leave no trace
    _is_rerouted = False
    _retained: Tensor | None = None
    # For a view: the gradient of its whole tensor, on the way to its part.
    _diverted: list[Tensor] | None = None

    # What a subclass provides.

    def make_whole(self, part: Tensor, routes: list[Route], *parts_of_views: Tensor) -> Tensor:
        """Return the whole tensor, whose backward also hands each view what its route has."""
        raise NotImplementedError

    def conversions(self) -> tuple[Convert, Convert]:
        """Return what makes the whole gradient of the part's, and the reverse."""
        raise NotImplementedError

    def layout_on_meta(self) -> Tensor:
        """As `on_meta`, for a tensor that is no view."""
        raise NotImplementedError

    def before_use(self, name: str) -> None:
        """Note that the function of this name needs the whole tensor."""

    def before_observing(self) -> None:
        """Note that a hook or `autograd.grad` will look at the gradient of the part."""

    # The whole tensor.

    @override
    def local_activation(self) -> Tensor:
        part = self.part
        return part.local_activation() if isinstance(part, LazyActivation) else part

    @override
    def materialize(self) -> Tensor:
        if self._was_rerouted():
            self._start_anew()
        elif self._whole is None:
            # A later use may need the gradient, whatever mode this one is in.
            with _in_the_mode_of(self.part), torch.enable_grad():
                self._whole = self._with_routes() if self.origin is None else self._take_view()
            self._whole_version = self._linked_version = writes_to(self._whole)
        assert self._whole is not None
        return self._whole

    def _with_routes(self) -> Tensor:
        """The gradient of a real view would bypass the part of the view that it stands for."""
        views, routes = [] if is_traced(self.part) else self._live_views(), []
        for view in views:
            view._diverted = []
            routes.append(Route(view._diverted, view.conversions()[1]))
        return self.make_whole(self.part, routes, *(view.part for view in views))

    def _start_anew(self) -> None:
        """After a custom Function has returned this tensor, the graph leads through itself."""
        with as_plain_tensors(), torch.enable_grad():
            self._whole, self._node = self.clone(), self.grad_fn
        self._whole_version = self._linked_version = writes_to(self._whole)
        self.origin = self._base = None
        self._is_exposed = self._is_rerouted = True

    def _take_view(self) -> Tensor:
        assert self.origin is not None
        view = self.origin.take(self.origin.base.materialize())
        if self._diverted is not None and view.grad_fn is not None and self._graph_has_part():
            if view is self.origin.base.materialize():
                view = view.view_as(view)
            assert view.grad_fn is not None
            view.grad_fn.register_prehook(partial(_divert, self._diverted, view.output_nr))
        return view

    def expose(self) -> Tensor:
        """Make and return the whole tensor, which alone counts from now on."""
        self.root._is_exposed = True
        return self.materialize()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached past `__torch_function__`. Autograd has then recorded this tensor itself."""
        name = func.__name__.partition(".")[0]
        may_write = name.endswith("_") or (func.is_view and name not in ("detach", "alias"))
        if may_write and isinstance(args[0], LazyActivation):  # as TorchScript may
            args[0].root._keep_values()
        args, kwargs = tree_map_only(LazyActivation, LazyActivation._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _keep_values(self) -> None:
        if self._whole is None and not is_traced(self.part):
            values = self._values()
            self.memory, self._is_exposed = self.memory or [values], True

    def _values(self) -> Tensor:
        if self._whole is not None:
            return self._whole if is_traced(self._whole) else self._whole.detach()
        if self.origin is not None:
            return self.origin.take(self.origin.base._values()).detach()
        with _in_the_mode_of(self.part):
            return self.make_whole(self.part.detach(), [])

    # Views and writes.

    @property
    def root(self) -> Self:
        """The tensor that this one is a view of, through any number of views, or itself."""
        return self if self._base is None else self._base

    def adopt_view(self, view: Self, origin: Origin) -> None:
        """Note that `view` is what `origin` takes of this tensor."""
        root = self.root
        view.origin, view._base = origin, root
        if root._views is None:
            root._views = []
        root._views.append(weakref.ref(view))

    def _live_views(self) -> list[Self]:
        return [view for reference in self._views or () if (view := reference()) is not None]

    def on_meta(self) -> Tensor:
        """Return a tensor with no values that lies in memory as the whole one would."""
        if self.origin is not None:
            return self.origin.take(self.origin.base.on_meta())
        return self.layout_on_meta()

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

    def _was_written(self) -> bool:
        return self._whole is not None and writes_to(self._whole) != self._whole_version

    def _was_rerouted(self) -> bool:
        """An autograd.Function that returns this tensor gives it a history that `part` lacks."""
        with as_plain_tensors():
            return self.grad_fn is not self._node

    def is_unbuilt(self) -> bool:
        """Whether nothing has made the whole tensor, so that a write to `part` is enough."""
        return self.root._whole is None

    def follow_write(self) -> None:
        """After a write in place, make the graph lead from each alias to the new values."""
        root = self.root
        if root._whole is not None:
            root._linked_version = writes_to(root._whole)
        if not torch.is_grad_enabled() or is_traced(self.part):
            return
        for alias in (root, *root._live_views()):
            if not alias._was_rerouted():
                values = alias.part if root._whole is None else alias.materialize()
                if values.requires_grad:
                    alias.link_to(values)

    def link_to(self, values: Tensor) -> None:
        """Send this tensor's gradient to `values`, which are its part or its whole tensor."""
        with as_plain_tensors():
            self._node = _Relink.apply(self, values).grad_fn

    def _follow_write_to_whole(self) -> None:
        root = self.root
        if root._whole is None or writes_to(root._whole) == root._linked_version:
            return
        if is_in_function_forward() and root._whole.requires_grad:
            raise RuntimeError(
                "A custom autograd.Function got a split activation that was written to through a "
                "slice. Pass it `x.clone()`."
            )
        self.follow_write()

    # Looking at the gradient.

    def _graph_has_part(self) -> bool:
        """Whether all of this tensor's gradient passes through its part."""
        root = self.root
        is_rerouted = root._is_rerouted or root._was_rerouted() or self._was_rerouted()
        return self.part.requires_grad and not is_rerouted and not root._was_written()

    def _passes_through_itself(self) -> bool:
        return self._was_rerouted() or (self._is_rerouted and not self._was_written())

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        """Register a hook that gets the whole gradient, also that of uses before this call."""
        if self._passes_through_itself():
            with as_plain_tensors():
                return super().register_hook(hook)
        if not self._graph_has_part():
            return self.expose().register_hook(hook)
        if getattr(getattr(hook, "func", None), "__module__", None) in _FABRICS_WRAPPERS:
            return self.part.register_hook(hook)  # It only checks who has called backward.
        self.before_observing()
        to_whole, to_part = self.conversions()

        def on_part(grad: Tensor | None) -> Tensor | None:
            if grad is None:  # Only other views of the same tensor were used.
                return None
            changed = hook(to_whole(grad))
            return None if changed is None else to_part(changed)

        return self.part.register_hook(on_part)

    @override
    def retain_grad(self) -> None:
        reference = weakref.ref(self)

        def keep(grad: Tensor) -> None:
            if (kept := reference()) is not None:
                kept._retained = grad if kept._retained is None else kept._retained + grad

        self.register_hook(keep)


def writes_to(tensor: Tensor) -> int:
    """Return the count of writes in place to the tensor. An inference tensor counts none."""
    return 0 if tensor.is_inference() else version_of(tensor)


@contextlib.contextmanager
def _in_the_mode_of(part: Tensor) -> Iterator[None]:
    """Leave inference mode and torch.func's transforms, where the part was made outside them."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled() and not part.is_inference():
            stack.enter_context(torch.inference_mode(False))
        if is_transforming():
            stack.enter_context(outside_transforms())
        yield


def _divert(to: list[Tensor], position: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Put a view's gradient in the list, and pass zeros to its base."""
    if grads[position] is None:
        return None
    to[:] = [grads[position]]
    return (*grads[:position], torch.zeros_like(to[0]), *grads[position + 1 :])


def of_metadata(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a function that needs no values. Call it under `as_plain_tensors`."""
    # The whole tensor, once there, may have a new shape or flag.
    if args and (lazy := args[0])._whole is not None and lazy.grad_fn is lazy._node:
        args = (lazy._whole, *args[1:])
    return func(*args, **kwargs)


def on_whole(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a function that has no rule, on the whole tensors."""
    if func is torch.autograd.grad:
        return _gradients(*args, **kwargs)
    if func is torch.autograd.backward and kwargs.get("inputs"):
        kwargs = kwargs | {"inputs": tuple(map(_retaining, kwargs["inputs"]))}
    if name == "grad" and func.__name__ == "__get__":
        whole = args[0]._whole
        return whole.grad if whole is not None and whole.is_leaf else args[0]._retained
    lazy = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyActivation)]
    for activation in lazy:
        activation.before_use(name)
        activation._follow_write_to_whole()
    if name in _GIVE_OUT_MEMORY or name in _CHANGE_FLAGS or func.__name__ == "__set__":
        lazy[0].expose()
    args, kwargs = made_whole((args, kwargs))
    result = func(*args, **kwargs)
    if name in _CHANGE_FLAGS and args[0].requires_grad and not is_traced(args[0]):
        with torch.enable_grad():  # A custom Function must find the new leaf.
            lazy[0].link_to(args[0])
    if not is_in_function_forward():
        for activation in lazy:
            activation._follow_write_to_whole()
    return result


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    by_part = [isinstance(x, LazyActivation) and x._graph_has_part() for x in inputs]
    for x, own in zip(inputs, by_part, strict=True):
        if own:
            x.before_observing()
    leaves = [x.part if own else _in_graph(x) for x, own in zip(inputs, by_part, strict=True)]
    grads = torch.autograd.grad(made_whole(outputs), leaves, **made_whole(options))
    return tuple(
        x.conversions()[0](grad) if own and grad is not None else grad
        for x, own, grad in zip(inputs, by_part, grads, strict=True)
    )


def _retaining(value: Any) -> Any:
    """What stands for one of the `inputs` of `backward`, each of which gets a `.grad`."""
    if not (isinstance(value, LazyActivation) and value._graph_has_part()):
        return value
    value.retain_grad()
    return value.part


def _in_graph(value: Any) -> Any:
    """What stands for an input of `autograd.grad` whose gradient does not pass through a part."""
    if isinstance(value, LazyActivation) and value._passes_through_itself():
        with as_plain_tensors():
            return torch.autograd.graph.get_gradient_edge(value)
    return made_whole(value)


class _Relink(torch.autograd.Function):
    """`values` are the part or the whole."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyActivation, values: Tensor) -> LazyActivation:
        ctx.to_part = lazy.conversions()[1] if values is lazy.part else None
        ctx.mark_dirty(lazy)
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        whole = materialized(grad)
        return None, whole if ctx.to_part is None else ctx.to_part(whole)


def made_whole(value: V) -> V:
    """Return nested containers with each lazy activation made whole. It may be a collective."""
    if not any(isinstance(leaf, LazyActivation) for leaf in tree_leaves(value)):
        return value
    whole: V = tree_map_only(LazyActivation, LazyActivation.materialize, value)
    return whole
