"""The operations that leave the logits unbuilt. Each returns None where it cannot."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.logits.chunks import Formula, Scores, compute_argmax, compute_scores
from lightning_sharded.parallel.logits.recipe import Recipe, Step
from lightning_sharded.parallel.logits.stand_in import (
    REGISTERED_RULES,
    Logits,
    derived,
    make_logits,
    summed,
)
from lightning_sharded.parallel.tensor.activations.rules.common import Arguments, Options, argument
from lightning_sharded.parallel.tensor.layers.region import copy_to_peers
from lightning_sharded.tensors.activation import LazyActivation, Origin
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.upstream import tree_leaves
from lightning_sharded.tensors.whole.proxies import watch_assignments

RULES = Rules()


@functools.cache
def register_rules() -> None:
    """Call it before the first `Logits` is made."""
    REGISTERED_RULES.update(RULES)
    watch_assignments()


def _bound(func: Any, args: Arguments, kwargs: Options) -> Callable[[Tensor], Any]:
    """Return the call as a function of its first argument, which it does not keep alive."""
    rest = args[1:]
    return lambda first: func(first, *rest, **kwargs)


def _has_tensors(args: Arguments, kwargs: Options) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves((args[1:], kwargs)))


def _sample(logits: Logits) -> Tensor:
    """Return a real tensor of one element, on which a call shows the dtype of its result."""
    return torch.zeros([1] * logits.ndim, dtype=logits.dtype, device=logits.device)


def _is_along_classes(logits: Logits, dim: Any) -> bool:
    class_dim = logits.recipe.class_dim
    return type(dim) is int and dim in (class_dim, class_dim - logits.ndim)


def _is_plain(tensor: Any, logits: Logits, *dtypes: torch.dtype) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.device == logits.device and tensor.dtype in dtypes


def _copy(
    source: Logits, function: Any, recipe: Recipe, meta: Tensor, is_linear: bool = True
) -> Tensor:
    """Return the stand-in for a result that is no view of `source`."""
    logits = make_logits(derived(source, function, meta, is_linear), recipe, meta)
    return logits.materialize() if _is_small(recipe) and not logits.requires_grad else logits


def _is_small(recipe: Recipe) -> bool:
    """A few rows, which the user may keep, take less memory than the weight in their recipe."""
    return recipe.rows.numel() < recipe.width and not recipe.columns.are_split


# Other rows, or the same in another shape.


def _view(
    source: Logits, origin: Origin, part: Tensor, meta: Tensor, rows: Tensor, class_dim: int
) -> Tensor:
    view = make_logits(part, replace(source.recipe, rows=rows, class_dim=class_dim), meta)
    source.adopt_view(view, origin)
    return view


def _origin(func: Any, args: Arguments, kwargs: Options, position: int | None = None) -> Origin:
    return Origin(args[0], func, args[1:], kwargs, position, torch.is_grad_enabled())


@RULES.add("stride is_contiguous dim_order")
def _layout(func: Any, args: Arguments, kwargs: Options) -> Any:
    return func(args[0].meta, *args[1:], **kwargs)


@RULES.add("detach")
def _detach(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    logits = args[0]
    if _is_small(logits.root.recipe):
        return None
    if logits.origin is not None:
        view: Tensor = logits.origin.take(logits.origin.base.detach())
        return view
    alias = make_logits(logits.part.detach(), logits.recipe, logits.meta)
    alias.memory = logits.memory
    return alias


@RULES.add("transpose permute movedim swapaxes t T mT narrow select unsqueeze squeeze")
@RULES.add("unbind split chunk tensor_split")
def _strided_view(func: Any, args: Arguments, kwargs: Options) -> Any:
    """The call is made on the tokens' numbers, repeated along the classes with a stride of 0."""
    logits, call = args[0], _bound(func, args, kwargs)
    if _has_tensors(args, kwargs):
        return None
    recipe = logits.recipe
    numbers = call(recipe.rows.unsqueeze(recipe.class_dim).expand(logits.shape))
    if is_single := isinstance(numbers, Tensor):
        numbers = [numbers]
    whole_classes = recipe.columns.total, 0
    geometries = [list(zip(each.shape, each.stride(), strict=True)) for each in numbers]
    if not all(whole_classes in each for each in geometries) or not all(map(torch.numel, numbers)):
        return None
    parts, metas = call(logits.part), call(logits.meta)
    parts, metas = ([parts], [metas]) if is_single else (parts, metas)
    views = []
    for position, geometry in enumerate(geometries):
        origin = _origin(func, args, kwargs, None if is_single else position)
        class_dim = geometry.index(whole_classes)
        rows = numbers[position].select(class_dim, 0)
        views.append(_view(logits, origin, parts[position], metas[position], rows, class_dim))
    return views[0] if is_single else tuple(views)


@RULES.add("view reshape flatten")
def _reshape(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    logits, call = args[0], _bound(func, args, kwargs)
    recipe, meta = logits.recipe, call(logits.meta)
    is_last = recipe.class_dim == logits.ndim - 1 and meta.shape[-1:] == logits.shape[-1:]
    if not is_last or meta.dtype != logits.dtype:
        return None
    if meta is logits.meta:
        return logits
    rows, class_dim = recipe.rows.reshape(meta.shape[:-1]), meta.ndim - 1
    if meta.untyped_storage() is logits.meta.untyped_storage():
        part = logits.part.view(meta.shape)
        return _view(logits, _origin(func, args, kwargs), part, meta, rows, class_dim)
    return _copy(logits, call, replace(recipe, rows=rows, class_dim=class_dim), meta)


@RULES.add("__getitem__")
def _index(func: Any, args: Arguments, kwargs: Options) -> Any:
    logits, index = args[0], list(args[1]) if type(args[1]) is tuple else [args[1]]
    if all(each is None or each is ... or type(each) in (int, slice) for each in index):
        return _strided_view(func, args, kwargs)
    # A mask or a list of rows, as in `logits[labels != -100]`.
    is_plain = (
        type(e) in (int, slice) or _is_plain(e, logits, torch.bool, torch.long) for e in index
    )
    if not all(is_plain) or logits.recipe.class_dim != logits.ndim - 1:
        return None
    masks = [each for each in index if isinstance(each, Tensor) and each.dtype == torch.bool]
    dims = len(index) + sum(mask.ndim - 1 for mask in masks)
    if dims == logits.ndim and type(index[-1]) is slice and index[-1] == slice(None):
        index, dims = index[:-1], dims - 1
    # With a scalar, torch takes a view.
    if dims >= logits.ndim or any(isinstance(each, Tensor) and not each.ndim for each in index):
        return None
    kept = tuple(each.clone() if isinstance(each, Tensor) else each for each in index)
    rows = logits.recipe.rows[kept]
    meta = logits.meta.new_empty(*rows.shape, logits.shape[-1])
    recipe = replace(logits.recipe, rows=rows, class_dim=rows.ndim)
    return _copy(logits, lambda whole: whole[kept], recipe, meta)


@RULES.add("contiguous clone")
def _same_values(func: Any, args: Arguments, kwargs: Options) -> Tensor:
    logits, call = args[0], _bound(func, args, kwargs)
    meta = call(logits.meta)
    return logits if meta is logits.meta else _copy(logits, call, logits.recipe, meta)


# Elementwise steps.


def _stepped(logits: Logits, step: Step, dtype: torch.dtype) -> Tensor | None:
    recipe = logits.recipe
    if recipe.normalized_as is not None or not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    meta = torch.empty_like(logits.meta, dtype=dtype)
    return _copy(
        logits, step.apply, replace(recipe, steps=(*recipe.steps, step)), meta, step.is_linear
    )


@RULES.add("to type float double half bfloat16")
def _cast(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    logits = args[0]
    if _has_tensors(args, kwargs) or "memory_format" in kwargs:
        return None
    sample = _sample(logits)
    result = func(sample, *args[1:], **kwargs)
    if result is sample:
        return logits
    if not isinstance(result, Tensor) or result.device != sample.device:
        return None
    dtype = result.dtype
    return _stepped(logits, Step(lambda values: values.to(dtype), is_cast=True), dtype)


@RULES.add("mul __rmul__ div true_divide")
def _scale(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if len(args) != 2 or kwargs:
        return None
    logits, factor = args
    if isinstance(factor, Tensor):
        if factor.ndim or not factor.is_floating_point() or isinstance(factor, LazyActivation):
            return None
        factor = materialized(factor).clone()
        if factor.requires_grad:
            return _scale_by_parameter(func, logits, factor)
    elif type(factor) not in (int, float):
        return None
    return _stepped(logits, Step(lambda values: func(values, factor), is_scale=True), logits.dtype)


def _scale_by_parameter(func: Any, logits: Logits, factor: Tensor) -> Tensor | None:
    """A learnt temperature scales the layer's input instead, and so gets its gradient there."""
    recipe, peers = logits.recipe, logits.recipe.columns.peers
    is_linear = recipe.normalized_as is None and all(step.is_linear for step in recipe.steps)
    if not (is_linear and logits.requires_grad):
        return None
    shared = factor if peers is None else copy_to_peers(factor, peers)
    terms = tuple(term._replace(hidden=func(term.hidden, shared)) for term in recipe.terms)
    meta = torch.empty_like(logits.meta)
    part = derived(logits, func, meta, False, factor)
    return make_logits(part, replace(recipe, terms=terms), meta)


@RULES.add("tanh")
def _tanh(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    return _stepped(args[0], Step(torch.tanh), args[0].dtype)


@RULES.add("add")
def _add(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    """As LoRA adds its own product to that of an output layer."""
    if len(args) != 2 or kwargs or type(args[1]) is not Logits or not args[1].follows_its_recipe():
        return None
    left, right = (logits.recipe for logits in args)
    # Logits with other rows, such as a view or a choice of them, have their own `rows`.
    are_whole = all(each.rows is each.calls[0].rows for each in (left, right))
    if not are_whole or left.rows.shape != right.rows.shape or left.columns != right.columns:
        return None
    if not all(step.is_scale for step in (*left.steps, *right.steps)):
        return None
    if args[0].part.is_inference() or args[1].part.is_inference():  # Autograd cannot save it.
        if torch.is_grad_enabled():
            return None
    if left.normalized_as is not None or right.normalized_as is not None:
        return None
    terms = [
        term._replace(hidden=recipe.after_steps(term.hidden))
        for recipe in (left, right)
        for term in recipe.terms
    ]
    meta = torch.empty_like(args[0].meta, dtype=torch.promote_types(args[0].dtype, args[1].dtype))
    recipe = replace(left, terms=tuple(terms), calls=left.calls + right.calls, steps=())
    return make_logits(summed(args[0], args[1], meta), recipe, meta)


@RULES.add("log_softmax")
def _log_softmax(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    logits, recipe = args[0], args[0].recipe
    if recipe.normalized_as or not _is_along_classes(logits, argument(args, kwargs, 1, "dim")):
        return None
    dtype, dim = func(_sample(logits), *args[1:], **kwargs).dtype, recipe.class_dim
    meta = logits.meta.new_empty(logits.shape, dtype=dtype)
    function = functools.partial(torch.log_softmax, dim=dim, dtype=dtype)
    return _copy(logits, function, replace(recipe, normalized_as=dtype), meta, is_linear=False)


# Results with one number for a row.


def _of_each_row(logits: Logits, formula: Formula, labels: Tensor | None = None) -> Tensor:
    rows = logits.recipe.rows
    places = torch.arange(rows.numel(), device=rows.device)
    labels = torch.zeros_like(places) if labels is None else labels.flatten().clone()
    return compute_scores(logits, Scores(formula, places, labels)).view(rows.shape)


def _reduced(func: Any, args: Arguments, kwargs: Options, compute: Callable[[], Tensor]) -> Any:
    logits = args[0]
    if not _is_along_classes(logits, argument(args, kwargs, 1, "dim")) or not logits.numel():
        return None
    sample = func(_sample(logits), *args[1:], **kwargs)
    result = compute().to(sample.dtype)
    return result.unsqueeze(logits.recipe.class_dim) if sample.ndim == logits.ndim else result


@RULES.add("argmax")
def _argmax(func: Any, args: Arguments, kwargs: Options) -> Any:
    return _reduced(func, args, kwargs, lambda: compute_argmax(args[0]))


@RULES.add("logsumexp")
def _logsumexp(func: Any, args: Arguments, kwargs: Options) -> Any:
    if args[0].recipe.normalized_as is not None:
        return None
    return _reduced(func, args, kwargs, lambda: _of_each_row(args[0], Formula(logsumexp=1.0)))


@RULES.add("gather")
def _gather(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    logits, index = args[0], argument(args, kwargs, 2, "index")
    recipe = logits.recipe
    if not _is_along_classes(logits, argument(args, kwargs, 1, "dim")) or "sparse_grad" in kwargs:
        return None
    one_for_a_row = recipe.rows.unsqueeze(recipe.class_dim).shape
    if not _is_plain(index, logits, torch.long) or index.shape != one_for_a_row:
        return None
    formula = Formula(logsumexp=0.0 if recipe.normalized_as is None else -1.0, at_label=1.0)
    return _of_each_row(logits, formula, index).view(index.shape).to(logits.dtype)


@RULES.add("cross_entropy nll_loss")
def _loss(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    (logits, target), recipe = args, args[0].recipe
    by_class, reduction = kwargs["weight"], kwargs["reduction"]
    smoothing = kwargs.get("label_smoothing", 0.0)
    if (func.__name__ == "nll_loss") != (recipe.normalized_as is not None):
        return None
    if kwargs["size_average"] is not None or kwargs["reduce"] is not None:
        return None
    if not _is_plain(target, logits, torch.long) or target.shape != recipe.rows.shape:
        return None
    if recipe.class_dim != 1 or reduction not in ("none", "sum", "mean") or not 0 <= smoothing <= 1:
        return None
    if by_class is not None and (smoothing or not _suits_classes(by_class, logits)):
        return None
    sample = _sample(logits)
    dtype = func(sample, sample[0].long()).dtype
    # The host waits for the device here, to learn how many rows have a label.
    places = (target.flatten() != kwargs["ignore_index"]).nonzero()[:, 0]
    labels = target.flatten()[places]
    weights = torch.ones_like(labels) if by_class is None else by_class[labels]
    scores = Scores(Formula(1.0, smoothing - 1.0, -smoothing), places, labels)
    if reduction == "none":
        losses = compute_scores(logits, scores) * weights
        return (
            losses.new_zeros(target.numel()).index_put((places,), losses).view_as(target).to(dtype)
        )
    total = compute_scores(logits, replace(scores, weights=weights))
    return (total / weights.sum(dtype=total.dtype) if reduction == "mean" else total).to(dtype)


def _suits_classes(by_class: Any, logits: Logits) -> bool:
    is_plain = _is_plain(by_class, logits, logits.dtype, torch.float32)
    return is_plain and not by_class.requires_grad and by_class.shape == (logits.shape[1],)
