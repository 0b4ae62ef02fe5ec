"""Finding the formulas of a step's scalars, from the torch calls that made them."""

import functools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharded.batch.formulas import (
    FUNCTIONS,
    Formula,
    Kind,
    Leaf,
    Number,
    Operation,
    detached,
    is_ratio,
    walk,
)
from lightning_sharded.sharding.weights.weight import runs_on_each_rank
from lightning_sharded.tensors.lazy import materialized

Arguments = tuple[Any, ...]
Options = dict[str, Any]

LARGEST_FORMULA = 200
LARGEST_SYNCED_COUNT = 8  # numbers from each rank
_ORIGIN_DEPTH = 16  # frames
_LOSSES = frozenset(
    "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy gaussian_nll_loss "
    "huber_loss kl_div l1_loss mse_loss nll_loss poisson_nll_loss smooth_l1_loss "
    "soft_margin_loss".split()
)
_COPIES = frozenset(
    "bfloat16 clone contiguous cpu cuda detach double flatten float half reshape squeeze to type "
    "type_as unsqueeze view view_as".split()
)
_SYNONYMS = {
    **dict.fromkeys(["max", "clamp_min"], "maximum"),
    **dict.fromkeys(["min", "clamp_max"], "minimum"),
    "true_divide": "div",
}
_REFLECTED = {"__rsub__": "sub", "__rdiv__": "div", "__rpow__": "pow"}
_ARITHMETIC = (*FUNCTIONS, *_SYNONYMS, *_REFLECTED, "clamp", "clip")
_IN_PLACE = frozenset(f"{name}_" for name in _ARITHMETIC)
_BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum")
_LINEAR = ("add", "sub", "neg", "mul")
_ONE_KIND_OF_SUM = ({Kind.SUM}, {Kind.TOTAL})


class _Known(NamedTuple):
    formula: Formula
    has_gradient: bool


class Tracer:
    """Follows the scalars of one rank. It starts no collective, and never waits for the device."""

    def __init__(self) -> None:
        self.leaves_made = 0
        self.has_synced_a_count = False  # since the last update
        self._synced = WeakIdKeyDictionary()
        self.begin_batch(1)

    def begin_batch(self, samples: int) -> None:
        """Forget the scalars of earlier batches."""
        self.samples = samples
        self.items: Number | None = None  # of any loss that we cannot follow, if the user says
        self._known, self._stacks = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._divided_by = WeakIdKeyDictionary()  # tensors whose sum will be a mean
        self._as_numbers: dict[float, Formula] = {}
        self._averaged_shapes: dict[torch.Size, int] = {}  # with the items that went into each
        self.samples_taken: set[int] = set()  # out of the batch, one by one

    # What the step's scalars are.

    def formula_of(self, value: object) -> Formula | None:
        """Return how a tensor follows from means and sums, or None if that is not known."""
        if not _is_scalar(value):
            return None
        known: _Known | None = self._known.get(value)
        if known is not None and (known.has_gradient or not value.requires_grad):
            return known.formula
        # The means and sums inside a custom Function are not in the graph.
        count = None if known is None else _count_of_mean(known.formula)
        count = self.items if count is None and value.grad_fn is not None else count
        return None if count is None else self.note_mean(value, count)

    def formula_of_alias(self, tensor: Tensor) -> Formula | None:
        """As `formula_of`, also for a `detach()` that was not traced."""
        address = tensor.data_ptr()
        aliases = (known for key, known in self._known.items() if key.data_ptr() == address)
        return next((known.formula for known in aliases), None)

    def note_mean(self, tensor: Tensor, count: Number) -> Leaf:
        """Note that the tensor is a mean of so many items, by code that we could not follow."""
        _drop_gradient_if_empty(tensor, count)
        return self._note_leaf(tensor, Kind.MEAN, count)

    def may_be_a_loop_over_samples(self, formula: Formula) -> bool:
        """Whether its means may be one for each sample, which then match none of another rank."""
        parts, samples = list(walk(formula)), max(self.samples, 1)
        operations = [part for part in parts if isinstance(part, Operation)]
        if samples == 1:  # A loop of one turn shows only in how its sum begins.
            is_loop = any(map(_begins_a_sum, operations))
        else:
            origins = Counter(part.origin for part in parts if isinstance(part, Leaf))
            is_loop = any(count > 1 for origin, count in origins.items() if origin is not None)
        scales = {(each.name, each.operands[-1]) for each in operations}
        is_averaged = bool(scales & {("div", samples), ("mul", 1 / samples)})
        return is_loop and (is_averaged or len(self.samples_taken) >= samples)

    def note_sync(self, own: Tensor, result: Tensor) -> None:
        """Note a collective of the user's, by which they may weight the loss themselves."""
        formula = self.formula_of_alias(own) if _is_scalar(own) else None
        is_count = formula is None or formula.is_sum
        if is_count and own.numel() <= LARGEST_SYNCED_COUNT and not own.requires_grad:
            self._synced[result], self.has_synced_a_count = True, True
        if not result.requires_grad:
            self._known.pop(result, None)

    def uses_synced_count(self, tensor: Tensor) -> bool:
        """Whether a count that the user has synced went into the tensor."""
        return tensor in self._synced

    # The calls.

    def before(self, name: str, args: Arguments) -> Arguments:
        """Return a call's arguments for `after`, with a copy of a scalar that it overwrites."""
        if name not in _IN_PLACE or not _is_scalar(args[0]):
            return args
        formulas = [self.formula_of(arg) for arg in args]
        if not any(formulas):
            return args
        earlier = args[0].clone()
        if formulas[0] is not None:
            self._remember(earlier, formulas[0])
        if args[0] in self._synced:
            self._synced[earlier] = True
        return earlier, *args[1:]

    def after(self, name: str, args: Arguments, kwargs: Options, result: Any) -> None:
        """Note a call that has returned."""
        if (observer := _OBSERVERS.get(name)) is not None:
            observer(self, name, args, result)
        if not (isinstance(result, Tensor) and args):
            return
        if self._synced and any(isinstance(arg, Tensor) and arg in self._synced for arg in args):
            self._synced[result] = True
        if name[-1] == "_" and name[-2] != "_":
            name = name[:-1]
            self._known.pop(result, None)
            self._stacks.pop(result, None)
        if (handler := _HANDLERS.get(name)) is not None:
            handler(self, name, args, kwargs, result)

    def _note_number(self, name: str, args: Arguments, result: Any) -> None:
        if (formula := self.formula_of(args[0])) is not None and not formula.is_sum:
            self._as_numbers[result] = detached(formula)

    def _note_hook(self, name: str, args: Arguments, result: Any) -> None:
        """The gradient must then pass through this tensor, and not go to its leaves."""
        if not runs_on_each_rank(args[-1]) and (formula := self.formula_of(args[0])) is not None:
            del self._known[args[0]]
            if (count := _count_of_mean(formula)) is not None:
                self.note_mean(args[0], count)

    def _note_samples_taken(self, name: str, args: Arguments, result: Any) -> None:
        index = args[-1][0] if isinstance(args[-1], tuple) and args[-1] else args[-1]
        if isinstance(index, slice) and type(index.start) is type(index.stop) is int:
            index = index.start if index.stop == index.start + 1 else None
        index = 0 if name == "unbind" else index
        if type(index) is not int or not args[0].ndim or args[0].size(0) != self.samples:
            return
        if name == "__getitem__" or (name == "select" and args[1] == 0):
            self.samples_taken.add(index)
        elif isinstance(result, tuple) and len(result) == self.samples and _takes_rows(name, args):
            self.samples_taken.update(range(self.samples))

    def _remember(self, tensor: Tensor, formula: Formula) -> None:
        if _is_scalar(tensor) and formula.size <= LARGEST_FORMULA:
            formula = formula if tensor.requires_grad else detached(formula)
            self._known[tensor] = _Known(formula, tensor.requires_grad)

    def _note_leaf(
        self, tensor: Tensor, kind: Kind, count: Number = 1.0, is_torchs_loss: bool = False
    ) -> Leaf:
        self.leaves_made += 1
        # A copy, since `loss += other` changes the tensor.
        leaf = Leaf(kind, tensor.clone(), count, is_torchs_loss, _origin())
        self._remember(tensor, leaf)
        return leaf

    def _note_loss(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        reduction = kwargs.get("reduction")
        if result.ndim or kwargs.get("size_average") is not None:
            return
        if reduction == "sum":
            self._note_leaf(result, Kind.TOTAL)
        elif reduction == "batchmean":
            self._note_leaf(result, Kind.MEAN, len(args[0]))
        elif reduction == "mean":
            has_labels = name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point()
            count = _count_labels(materialized(args[1]), kwargs) if has_labels else args[0].numel()
            self._note_leaf(result, Kind.MEAN, count, is_torchs_loss=True)

    def _note_reduction(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        source = args[0]
        if source.is_nested:
            return
        count = self._divided_by.get(source) if name == "sum" else None
        if result.ndim:
            dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            if name == "mean" and 0 in (dims if isinstance(dims, list | tuple) else [dims]):
                self._averaged_shapes[result.shape] = source.numel()
            elif count is not None:
                self._divided_by[result] = count
        elif (formula := self.formula_of(source)) is not None:
            self._remember(result, formula)
        elif (formulas := self._stacks.get(source)) is not None:
            if name == "mean":
                formulas = [_operation("div", each, float(len(formulas))) for each in formulas]
            self._note_operation("add", formulas, result)
        elif count is not None:
            self._note_leaf(result, Kind.MEAN, count)
        elif name == "mean" or source.shape in self._averaged_shapes:
            items = self._averaged_shapes.get(source.shape, source.numel())
            self._note_leaf(result, Kind.MEAN, items)
        else:
            self._note_leaf(result, Kind.SUM)

    def _note_stack(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if result.ndim == 1 and all(formulas := [self.formula_of(each) for each in args[0]]):
            self._stacks[result] = formulas

    def _note_tensor(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if type(args[0]) is float and args[0] in self._as_numbers:
            self._remember(result, self._as_numbers[args[0]])

    def _note_copy(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if (formula := self.formula_of(args[0])) is not None:
            self._remember(result, formula)
        else:
            self._pass_on_divisor(name, args, kwargs, result)

    def _note_where(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        """Around a ratio, it guards against a count of 0."""
        formulas = [self.formula_of(arg) for arg in args[1:]]
        ratios = [formula for formula in formulas if formula is not None and is_ratio(formula)]
        if len(ratios) == 1 and sum(getattr(arg, "requires_grad", False) for arg in args) <= 1:
            self._remember(result, ratios[0])
        else:
            self._pass_on_divisor(name, args, kwargs, result)

    def _note_arithmetic(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if name in _REFLECTED:
            name, args = _REFLECTED[name], args[::-1]
        if name in ("clamp", "clip"):
            limits = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            (name, limit), *others = (pair for pair in limits.items() if pair[1] is not None)
            args, kwargs = (args[0], limit), dict.fromkeys(dict(others), True)
            name = {"min": "maximum", "max": "minimum"}.get(name, name)
        name = _SYNONYMS.get(name, name)
        if not _is_scalar(result):
            if name == "div":
                self._note_division_of_items(args, result)
            elif name in ("mul", "neg", "nan_to_num"):
                self._pass_on_divisor(name, args, kwargs, result)
            return
        formulas = [self.formula_of(arg) for arg in args]
        has_options = any(isinstance(option, Tensor) or option for option in kwargs.values())
        are_numbers = all(isinstance(arg, Tensor | int | float) for arg in args)
        if any(formulas) and are_numbers and not has_options and len(args) == 1 + (name in _BINARY):
            operands = [
                formula or self._operand(name, arg, formulas[index - 1], is_second=index == 1)
                for index, (arg, formula) in enumerate(zip(args, formulas, strict=True))
            ]
            self._note_operation(name, operands, result)

    def _operand(self, name: str, value: Number, other: Any, is_second: bool) -> Formula | float:
        """Return what stands for a number or a tensor whose origin is not known."""
        is_tensor = isinstance(value, Tensor)
        if isinstance(value, Tensor):
            value = materialized(value).clone()
            if value.requires_grad:
                return Leaf(Kind.OTHER, value)
        if other.is_sum and name == "div" and is_second:
            if not is_tensor and value == 1 and self.samples != 1:  # `max(count, 1)` may hide a 0.
                value = next(part for part in walk(other) if isinstance(part, Leaf)).value != 0
            return Leaf(Kind.SUM, value)
        if not is_tensor:
            return float(value)
        if name not in ("add", "sub"):
            return Leaf(Kind.FACTOR, value)
        return Leaf(other.kind if isinstance(other, Leaf) and other.is_sum else Kind.OTHER, value)

    def _note_operation(self, name: str, operands: Sequence[Any], result: Tensor) -> None:
        if name == "mul" and isinstance(operands[0], float):
            operands = operands[::-1]
        formula = _operation(name, *operands)
        kinds = {getattr(each, "kind", None) for each in operands if not isinstance(each, float)}
        is_shifted = name != "mul" and any(isinstance(each, float) and each for each in operands)
        if formula.is_sum and name in _LINEAR and not is_shifted and kinds in _ONE_KIND_OF_SUM:
            # It becomes one sum, since ranks may add up different numbers of chunks.
            self._note_leaf(
                result, Kind.TOTAL if name == "add" and Kind.TOTAL in kinds else Kind.SUM
            )
        else:
            self._remember(result, formula)

    def _note_division_of_items(self, args: Arguments, result: Tensor) -> None:
        """`(losses / count).sum()` is a mean too."""
        count = args[-1]
        if type(count) is int or (_is_scalar(count) and not count.requires_grad):
            formula = self.formula_of(count)
            if formula is not None and formula.is_sum and (own := _count_in(formula)) is not None:
                count = own
            self._divided_by[result] = count
            _drop_gradient_if_empty(result, count)

    def _pass_on_divisor(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        for arg in args if self._divided_by else ():
            if isinstance(arg, Tensor) and (count := self._divided_by.get(arg)) is not None:
                self._divided_by[result] = count
                if name == "mul":
                    _drop_gradient_if_empty(result, count)


def _is_scalar(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or value.ndim > 1 or value.is_nested:
        return False
    return value.numel() == 1 and not value.is_complex()


def _origin() -> Hashable:
    """Where in the program we are. The turns of a loop have the same, and no two other calls."""
    frames = islice(traceback.walk_stack(sys._getframe()), _ORIGIN_DEPTH)
    return hash(tuple(_position(frame.f_code, frame.f_lasti) for frame, _ in frames))


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Hashable:
    """Lines and columns, since Python makes a call from another offset once it has optimized it."""
    return next(islice(code.co_positions(), offset // 2, None))


def _begins_a_sum(operation: Operation) -> bool:
    """Whether it adds to 0 or to a tensor of unknown origin, or adds up a stack of one."""
    starts = (each for each in operation.operands if not isinstance(each, Operation))
    has_start = any(each == 0 or getattr(each, "origin", 0) is None for each in starts)
    return operation.name == "add" and (has_start or len(operation.operands) == 1)


def _takes_rows(name: str, args: Arguments) -> bool:
    """Whether `unbind`, `split` or `chunk` cuts along the first dimension."""
    return args[1 if name == "unbind" else 2 :] in ((), (0,))


def _operation(name: str, *operands: Any) -> Operation:
    formulas = [operand for operand in operands if not isinstance(operand, float)]
    is_linear = name in _LINEAR and (name != "mul" or len(formulas) == 1)
    is_sum = is_linear and all(formula.is_sum for formula in formulas)
    is_limited_sum = name in ("maximum", "minimum") and formulas[0].is_sum
    size = 1 + sum(formula.size for formula in formulas)
    return Operation(name, operands, size, is_sum or is_limited_sum)


def _count_in(divisor: Formula) -> Number | None:
    """The count itself, past a limit or a small constant that keeps it from being 0."""
    sums = [part.value for part in walk(divisor) if isinstance(part, Leaf) and part.is_sum]
    return sums[0] if len(sums) == 1 else None


def _count_of_mean(formula: Formula) -> Number | None:
    """The count of a formula that is one mean, but for constants."""
    while isinstance(formula, Operation) and not is_ratio(formula):
        parts = [each for each in formula.operands if not isinstance(each, float)]
        if len(parts) != 1:
            return None
        (formula,) = parts
    if isinstance(formula, Operation):
        return _count_in(formula.operands[1])
    return formula.count if formula.kind is Kind.MEAN else None


def _count_labels(target: Tensor, options: Options) -> Tensor:
    is_counted = target != options["ignore_index"]
    if options["weight"] is None:
        return is_counted.sum()
    weights = materialized(options["weight"]).detach()
    return (weights[target.long() * is_counted] * is_counted).sum()


def _drop_gradient_if_empty(tensor: Tensor, count: Number) -> None:
    """What was divided by a count of 0 has NaN for its gradient, even with a weight of 0."""
    if tensor.grad_fn is not None and (isinstance(count, Tensor) or count == 0):
        tensor.grad_fn.register_hook(partial(_zeros_unless, torch.as_tensor(count != 0)))


def _zeros_unless(condition: Tensor, gradients: Arguments, _: Any) -> Arguments:
    return tuple(None if each is None else torch.where(condition, each, 0) for each in gradients)


_OBSERVERS: dict[str, Callable[[Tracer, str, Arguments, Any], None]] = {
    **dict.fromkeys(["item", "__float__"], Tracer._note_number),
    **dict.fromkeys(["register_hook", "retain_grad"], Tracer._note_hook),
    **dict.fromkeys("__getitem__ select unbind split chunk".split(), Tracer._note_samples_taken),
}
_HANDLERS: dict[str, Callable[[Tracer, str, Arguments, Options, Tensor], None]] = {
    **dict.fromkeys(_ARITHMETIC, Tracer._note_arithmetic),
    **dict.fromkeys(_COPIES, Tracer._note_copy),
    **dict.fromkeys(_LOSSES, Tracer._note_loss),
    **dict.fromkeys(["mean", "sum", "count_nonzero"], Tracer._note_reduction),
    **dict.fromkeys(["tensor", "as_tensor"], Tracer._note_tensor),
    "masked_fill": Tracer._pass_on_divisor,
    "stack": Tracer._note_stack,
    "where": Tracer._note_where,
}
