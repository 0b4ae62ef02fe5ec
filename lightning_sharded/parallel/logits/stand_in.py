"""The tensor that stands for the logits, and its place in autograd's graph."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.parallel.logits.recipe import Recipe, save_recipe, saved_recipe
from lightning_sharded.parallel.tensor.collectives import ScatterToTensorParallel
from lightning_sharded.tensors.activation import (
    Convert,
    LazyActivation,
    Route,
    of_metadata,
    on_whole,
)
from lightning_sharded.tensors.lazy import METADATA, materialized
from lightning_sharded.tensors.rules import Rules, is_torchs
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    current_backward,
    has_saved_tensors_hooks,
    is_in_function_forward,
    is_transforming,
)
from lightning_sharded.tensors.whole.upstream import ASSIGNMENT_KEYS, new_proxy

REGISTERED_RULES = Rules()
"""How to do without the values. The logits are a rule's first argument. It may return None."""


def may_stay_unbuilt() -> bool:
    """Whether this is plain eager code. A recomputation must save the same tensors twice."""
    if torch.compiler.is_compiling() or is_transforming() or is_in_function_forward():
        return False
    return current_backward() == -1 and not has_saved_tensors_hooks()


class Logits(LazyActivation):
    """Acts as the logits that its `recipe` describes. The package's docstring says how."""

    recipe: Recipe
    meta: Tensor  # It lies in memory as the whole tensor would.
    # The built values, if any. Detached aliases share this list, and so keep no graph alive.
    memory: list[Tensor]
    has_own_weights = True

    @override
    def make_whole(self, part: Tensor, routes: list[Route], *parts_of_views: Tensor) -> Tensor:
        if not self.memory:
            if self.recipe.columns.are_split and part.requires_grad:
                warnings.warn(
                    "split_logits=True saves nothing here: a training step uses the logits for "
                    "something other than cross-entropy with class indices, so they are gathered.",
                    SlowPathWarning,
                    stacklevel=2,
                )
            self.recipe.columns.announce_use(Label.SPLIT_ACTIVATION)
            self.memory.append(self.recipe.build(self.meta))
        whole: Tensor = _Attach.apply(part, self.memory, routes, *parts_of_views)
        return whole

    @override
    def is_unbuilt(self) -> bool:
        return not self.root.memory

    @override
    def conversions(self) -> tuple[Convert, Convert]:
        return materialized, materialized

    @override
    def layout_on_meta(self) -> Tensor:
        return self.meta

    @override
    def before_observing(self) -> None:
        for call in self.recipe.calls:
            call.is_observed = True

    def follows_its_recipe(self) -> bool:
        """Whether rules apply. Once the logits are built, using them costs less."""
        return self.is_unbuilt() and self.has_current_part()

    # To the compiler, this is a wrapper around the built logits.

    @functools.cached_property
    def values_for_compiler(self) -> Tensor:
        """The whole logits, outside autograd."""
        if self._whole is None:
            self.materialize()
        return self._values()

    @override
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # The compiler also prints its own copies, which have no recipe.
        return repr(self.materialize() if self._whole is None else self._whole)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_for_compiler"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "Logits":
        whole = inner["values_for_compiler"]
        logits = _without_storage(whole, whole)
        logits._whole = logits.values_for_compiler = whole
        return logits

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, called_name(func)
        if name in METADATA and func.__name__ != "__set__":
            with as_plain_tensors():
                return of_metadata(func, args, kwargs)
        if name == "mul" and len(args) == 2 and type(args[0]) is Tensor and not args[0].ndim:
            args = args[::-1]
        rule = REGISTERED_RULES.get(name) if is_torchs(func) and "out" not in kwargs else None
        if rule is not None and args and type(args[0]) is Logits:
            if args[0].follows_its_recipe() and may_stay_unbuilt():
                if (result := rule(func, args, kwargs)) is not None:
                    return result
        result = on_whole(func, name, args, kwargs)
        return args[0] if name == "requires_grad_" else result  # `nn.Parameter` checks the class.


def make_logits(part: Tensor, recipe: Recipe, meta: Tensor) -> Logits:
    """Return the stand-in whose gradient passes through the placeholder `part`."""
    logits: Logits
    if part.requires_grad and torch.is_grad_enabled():
        logits = _Wrap.apply(part, meta)
    else:
        logits, part = _without_storage(part, meta), part.detach()
        recipe = replace(recipe, terms=tuple(term.detached() for term in recipe.terms))
    logits.part, logits.recipe, logits.meta, logits.memory = part, recipe, meta, []
    return logits


def _without_storage(part: Tensor, meta: Tensor) -> Logits:
    return new_proxy(Logits, meta, part.device, ASSIGNMENT_KEYS)


def _placeholder(meta: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(meta.shape, [0] * meta.ndim, dtype=meta.dtype, device=device)


class _Wrap(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, meta: Tensor) -> Logits:
        logits = _without_storage(part, meta)
        logits._node = ctx
        return logits

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return materialized(grad), None


def built(part: Tensor, recipe: Recipe, meta: Tensor) -> Tensor:
    """Return the logits as their recipe has them, whose gradient goes to their placeholder."""
    whole: Tensor = _Attach.apply(part, [recipe.build(meta)], [])
    return whole


class _Attach(torch.autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any, part: Tensor, memory: list[Tensor], routes: list[Route], *_: Tensor
    ) -> Tensor:
        ctx.routes = routes
        return memory[0].detach()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad, None, None, *(route.take() for route in ctx.routes)


def projected(recipe: Recipe, meta: Tensor) -> Logits:
    """Return the stand-in for an output layer's own product."""
    return make_logits(_Project.apply(recipe, meta, *recipe.operands), recipe, meta)


class _Project(torch.autograd.Function):
    """The backward of the output layer, for a whole gradient."""

    @staticmethod
    @override
    def forward(ctx: Any, recipe: Recipe, meta: Tensor, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        save_recipe(ctx, recipe)
        return _placeholder(meta, recipe.rows.device)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        ctx.recipe.calls[0].head.has_early_gradient = False
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        recipe, _ = saved_recipe(ctx)
        columns, is_needed = recipe.columns, iter(ctx.needs_input_grad[2:])
        own = grad.reshape(-1, columns.total)
        if columns.peers is not None:
            own = ScatterToTensorParallel.apply(own, columns.cut, columns.peers)
        gradients = []
        for term in recipe.terms:
            gradients.append(own @ term.own_weight if next(is_needed) else None)
            gradients.append(own.T @ term.hidden if next(is_needed) else None)
        return None, None, *gradients


def derived(
    source: Logits, function: Callable[..., Tensor], meta: Tensor, is_linear: bool, *others: Tensor
) -> Tensor:
    """Return the placeholder for `function(source, *others)`.

    Args:
        is_linear: Whether its backward needs no values. It then takes no others.
    """
    recipe = None if is_linear else source.recipe
    part: Tensor = _Derive.apply(function, recipe, source.meta, meta, source.part, *others)
    return part


class _Derive(torch.autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any,
        function: Callable[..., Tensor],
        recipe: Recipe | None,
        source_meta: Tensor,
        meta: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.meta, ctx.is_linear = function, source_meta, recipe is None
        if recipe is not None:
            save_recipe(ctx, recipe, *inputs)
        return _placeholder(meta, inputs[0].device)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():
            if ctx.is_linear:
                inputs = [_placeholder(ctx.meta, grad.device).requires_grad_()]
            else:
                recipe, (part, *others) = saved_recipe(ctx)
                # Aliases, so that this pass stops here, and does not run on through the model.
                inputs = [built(part, recipe, ctx.meta), *(each.view(()) for each in others)]
            result = ctx.function(*inputs).to(grad.dtype)
        found = torch.autograd.grad(result, inputs, grad, create_graph=torch.is_grad_enabled())
        return None, None, None, None, *found


def summed(left: Logits, right: Logits, meta: Tensor) -> Tensor:
    """Return the placeholder for the sum of two logits of one shape."""
    part: Tensor = _Sum.apply(left.part, right.part, meta)
    return part


class _Sum(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, left: Tensor, right: Tensor, meta: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _placeholder(meta, left.device)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return grad, grad, None
