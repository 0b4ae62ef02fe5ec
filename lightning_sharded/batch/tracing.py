"""Finding the formulas of a step's scalars, from the torch calls that made them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharded.batch.counts import (
    LOSSES,
    count_in,
    count_labels,
    count_of_first_mean,
    count_of_loss,
    count_of_mean,
    drop_gradient_if_empty,
)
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
from lightning_sharded.batch.sample_loops import SampleLoops, origin
from lightning_sharded.sharding.weights.weight import runs_on_each_rank
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.upstream import version_of

Arguments = tuple[Any, ...]
Options = dict[str, Any]

LARGEST_FORMULA = 200
LONGEST_VECTOR = 16  # of scalars, in arithmetic
LARGEST_SYNCED_COUNT = 8  # numbers from each rank
_COPIES = frozenset(
    "bfloat16 clone contiguous cpu cuda data detach double flatten float half reshape squeeze to "
    "type type_as unsqueeze view view_as".split()
)
_SYNONYMS = {
    **dict.fromkeys(["max", "clamp_min"], "maximum"),
    **dict.fromkeys(["min", "clamp_max"], "minimum"),
    "true_divide": "div",
}
_REFLECTED = {"__rsub__": "sub", "__rdiv__": "div", "__rpow__": "pow"}
_ARITHMETIC = (*FUNCTIONS, *_SYNONYMS, *_REFLECTED)
_IN_PLACE = frozenset(f"{name}_" for name in (*_ARITHMETIC, "clamp", "clip"))
_CHECKS = "isnan isinf isfinite logical_not logical_or __invert__ __or__".split()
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
        self.begin_batch(1, None)

    @property
    def samples(self) -> int:
        """Those of this rank's batch."""
        return self.loops.samples

    def begin_batch(self, samples: int, batch: Any) -> None:
        """Forget the scalars of earlier batches."""
        self.loops = SampleLoops(samples, batch)
        self.items: Number | None = None  # of any loss that we cannot follow, if the user says
        self._known, self._vectors = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._divided_by = WeakIdKeyDictionary()  # tensors whose sum will be a mean
        self._divided_by_mean = WeakIdKeyDictionary()
        self._unreduced = WeakIdKeyDictionary()  # the losses of single items
        self._checks = WeakIdKeyDictionary()  # whether a scalar is finite
        self._compiled: tuple[Tensor, Tensor] | None = None  # a mean, and its count
        self._as_numbers: dict[float, Formula] = {}
        self._averaged_shapes: dict[torch.Size, int] = {}  # with the items that went into each

    # What the step's scalars are.

    def formula_of(self, value: object) -> Formula | None:
        """Return how a tensor follows from means and sums, or None if that is not known."""
        if not _is_scalar(value):
            return None
        known: _Known | None = self._known.get(value)
        if known is not None and (known.has_gradient or not value.requires_grad):
            return known.formula
        # The means and sums inside a custom Function are not in the graph.
        count = None if known is None else count_of_mean(known.formula)
        count = self.items if count is None and value.grad_fn is not None else count
        if count is None and self._compiled is not None:
            mean, labels = self._compiled
            is_of_same_graph = mean.grad_fn is not None and mean.grad_fn is value.grad_fn
            count = labels if value is mean or is_of_same_graph else None
        return None if count is None else self.note_mean(value, count)

    def formula_of_alias(self, tensor: Tensor) -> Formula | None:
        """As `formula_of`, also for a `detach()` that was not traced."""
        address = tensor.data_ptr()
        aliases = (known for key, known in self._known.items() if key.data_ptr() == address)
        return next((known.formula for known in aliases), None)

    def note_mean(self, tensor: Tensor, count: Number) -> Leaf:
        """Note that the tensor is a mean of so many items, by code that we could not follow."""
        drop_gradient_if_empty(tensor, count)
        return self._note_leaf(tensor, Kind.MEAN, count)

    def note_in_graph(self, loss: Tensor, options: Options) -> None:
        """Note a cross-entropy that is being compiled. Its graph then also returns the count."""
        labels = options["target"]
        if options["reduction"] == "mean" and not labels.is_floating_point():
            self._compiled = loss, count_labels(labels, options)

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
        if name.endswith("_") and not name.endswith("__"):
            name = name[:-1]
            self._known.pop(result, None)
            for marked in (self._unreduced, self._divided_by_mean):
                marked.pop(result, None)
        if (handler := _HANDLERS.get(name)) is not None:
            handler(self, name, args, kwargs, result)

    def _note_number(self, name: str, args: Arguments, result: Any) -> None:
        if (formula := self.formula_of(args[0])) is not None and not formula.is_sum:
            self._as_numbers[result] = detached(formula)

    def _note_hook(self, name: str, args: Arguments, result: Any) -> None:
        """The gradient must then pass through this tensor, and not go to its leaves."""
        if not runs_on_each_rank(args[-1]) and (formula := self.formula_of(args[0])) is not None:
            del self._known[args[0]]
            self._note_as_mean(args[0], count_of_mean(formula))

    def _note_part(self, name: str, args: Arguments, result: Any) -> None:
        self.loops.note_taken(name, args, result)
        if name == "__getitem__" and isinstance(result, Tensor):
            if type(args[1]) is int and (formulas := self._formulas_in(args[0])):
                self._remember(result, formulas[args[1]])
            else:
                self._note_copy(name, args, {}, result)

    def _note_element(self, name: str, args: Arguments, result: Any) -> None:
        """`losses[0] = mean`, as in YOLO."""
        vector, index, value = args
        if type(index) is int and _is_short(vector) and (formula := self.formula_of(value)):
            formulas = self._formulas_in(vector, writes_since=1) or [None] * len(vector)
            formulas[index] = formula
            self._note_vector(vector, formulas)

    def _remember(self, tensor: Tensor, formula: Formula | None) -> None:
        if formula is None or not _is_scalar(tensor):
            return
        if formula.size <= LARGEST_FORMULA:
            formula = formula if tensor.requires_grad else detached(formula)
            self._known[tensor] = _Known(formula, tensor.requires_grad)
        elif not any(self.loops.signs_in(formula)) and not self.loops.taken:
            self._note_as_mean(tensor, count_of_first_mean(formula))

    def _note_as_mean(self, tensor: Tensor, count: Number | None) -> None:
        """For what follows from a mean in a way that we do not follow."""
        if count is not None and _is_scalar(tensor):
            self.note_mean(tensor, count)

    def _note_leaf(
        self,
        tensor: Tensor,
        kind: Kind,
        count: Number = 1.0,
        source: Tensor | None = None,
        is_torchs_loss: bool = False,
    ) -> Leaf:
        self.leaves_made += 1
        shape = None if source is None else source.shape
        # A copy, since `loss += other` changes the tensor.
        leaf = Leaf(kind, tensor.clone(), count, is_torchs_loss, origin(), shape)
        self._remember(tensor, leaf)
        return leaf

    def _note_loss(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        reduction, source = kwargs.get("reduction"), args[0]
        if kwargs.get("size_average") is not None:
            return
        if reduction == "none":
            self._unreduced[result] = True
        elif reduction == "sum":  # That of a weight is a penalty, which each rank has whole.
            self._note_leaf(result, Kind.SUM if isinstance(source, Parameter) else Kind.TOTAL)
        elif reduction == "batchmean":
            self._note_leaf(result, Kind.MEAN, len(source), source)
        elif reduction == "mean":
            count = count_of_loss(name, args, kwargs)
            self._note_leaf(result, Kind.MEAN, count, source, is_torchs_loss=True)

    def _note_reduction(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        source = args[0]
        if source.is_nested:
            return
        count = self._divided_by.get(source) if name == "sum" else None
        if result.ndim:
            dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            if name == "mean" and 0 in (dims if isinstance(dims, list | tuple) else [dims]):
                self._averaged_shapes[result.shape] = source.numel()
            elif name == "sum":
                self._pass_on(name, args, kwargs, result)
        elif (formula := self.formula_of(source)) is not None:
            self._remember(result, formula)
        elif name != "nanmean" and (terms := self._terms_in(source)):
            if name == "mean":
                terms = [_operation("div", each, float(len(terms))) for each in terms]
            self._note_operation("add", terms, result)
        elif count is not None:
            self._note_leaf(result, Kind.MEAN, count, source)
        elif name == "nanmean":
            self._note_leaf(result, Kind.MEAN, (~source.isnan()).sum(), source)
        elif name == "mean" or source.shape in self._averaged_shapes:
            items = self._averaged_shapes.get(source.shape, source.numel())
            share = self._divided_by_mean.get(source)  # as in `mask / mask.mean()`
            self._note_leaf(result, Kind.MEAN, items if share is None else items * share, source)
        else:
            counts_rows = not source.is_floating_point() and source.shape[:1] == (self.samples,)
            is_total = counts_rows or source in self._unreduced
            self._note_leaf(result, Kind.TOTAL if is_total else Kind.SUM, source=source)

    # Short vectors of such scalars.

    def _note_vector(self, vector: Tensor, formulas: Sequence[Formula | None]) -> None:
        if any(formulas) and vector.shape == (len(formulas),) and not vector.is_inference():
            self._vectors[vector] = version_of(vector), formulas

    def _formulas_in(self, vector: object, writes_since: int = 0) -> list[Formula | None]:
        """Return those of its elements, or nothing. A write through a view makes them unknown."""
        if not (self._vectors and isinstance(vector, Tensor) and vector in self._vectors):
            return []
        version, formulas = self._vectors[vector]
        return list(formulas) if version_of(vector) == version + writes_since else []

    def _terms_in(self, vector: Tensor) -> list[Formula]:
        formulas = enumerate(self._formulas_in(vector))
        return [formula or Leaf(Kind.OTHER, vector[index].clone()) for index, formula in formulas]

    def _elements_of(self, value: Any, length: int) -> Sequence[Any]:
        if not (isinstance(value, Tensor) and value.shape == (length,)):
            return [value] * length
        elements = materialized(value).clone().unbind()
        for element, formula in zip(elements, self._formulas_in(value), strict=False):
            self._remember(element, formula)
        return elements

    def _note_by_element(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        results = result.clone().unbind()
        columns = [self._elements_of(arg, len(results)) for arg in args]
        for element, *operands in zip(results, *columns, strict=True):
            self._note_arithmetic(name, tuple(operands), kwargs, element)
        self._note_vector(result, [self.formula_of(element) for element in results])

    def _note_stack(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if result.shape == (len(args[0]),):
            self._note_vector(result, [self.formula_of(each) for each in args[0]])

    # Arithmetic.

    def _note_tensor(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if type(args[0]) is float and args[0] in self._as_numbers:
            self._remember(result, self._as_numbers[args[0]])

    def _note_copy(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if (formula := self.formula_of(args[0])) is not None:
            self._remember(result, formula)
        elif name != "__getitem__" and (formulas := self._formulas_in(args[0])):
            self._note_vector(result, formulas)
        else:
            self._pass_on(name, args, kwargs, result)

    def _note_check(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if _is_scalar(result) and (name.startswith("is") or args[0] in self._checks):
            self._checks[result] = True

    def _note_where(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        """It may guard against a count of 0, which is one rank's affair."""
        graphs = sum(getattr(arg, "requires_grad", False) for arg in args)
        formulas = [formula for formula in map(self.formula_of, args[1:]) if formula is not None]
        if len(formulas) != 1 or graphs > 1:
            self._pass_on(name, args, kwargs, result)
        elif is_ratio(formulas[0]) or args[0] in self._checks:
            self._remember(result, _operation("nan_to_num", formulas[0]))
        else:
            self._note_as_mean(result, count_of_mean(formulas[0]))

    def _note_clamp(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        limits = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
        given = {end: limit for end, limit in limits.items() if limit is not None}
        source = args[0]
        if len(given) == 2 and self.formula_of(source) is not None:
            least = given.pop("min")
            source = source.clamp(min=least)
            self._note_arithmetic("maximum", (args[0], least), {}, source)
        if len(given) == 1:
            name = "maximum" if "min" in given else "minimum"
            self._note_arithmetic(name, (source, *given.values()), {}, result)

    def _note_arithmetic(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        if name in _REFLECTED:
            name, args = _REFLECTED[name], args[::-1]
        elif name == "nan_to_num":  # What it puts in has no gradient.
            args, kwargs = args[:1], {}
        name = _SYNONYMS.get(name, name)
        if not _is_scalar(result):
            if self._vectors and _is_short(result) and any(map(self._formulas_in, args)):
                self._note_by_element(name, args, kwargs, result)
            elif name == "div":
                self._note_division_of_items(args, result)
            elif name in ("mul", "neg", "nan_to_num"):
                self._pass_on(name, args, kwargs, result)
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
            if isinstance(formula, Leaf) and formula.kind is Kind.MEAN:
                self._divided_by_mean[result] = formula.value
            elif formula is not None and formula.is_sum and (own := count_in(formula)) is not None:
                count = own
            self._divided_by[result] = count
            drop_gradient_if_empty(result, count)

    def _pass_on(self, name: str, args: Arguments, kwargs: Options, result: Tensor) -> None:
        """What is known of a tensor's sum also holds after a copy, a mask or a partial sum."""
        if not (self._divided_by or self._unreduced):
            return
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        for tensor in tensors:
            if (count := self._divided_by.get(tensor)) is not None:
                self._divided_by[result] = count
                if name == "mul":
                    drop_gradient_if_empty(result, count)
            if name != "sum" and (share := self._divided_by_mean.get(tensor)) is not None:
                self._divided_by_mean[result] = share
        # Other factors may be the user's own way to make a mean of it.
        are_masks = all(each in self._unreduced or each.dtype == torch.bool for each in tensors)
        if are_masks and (name != "mul" or len(tensors) == 2):
            if any(tensor in self._unreduced for tensor in tensors):
                self._unreduced[result] = True


def _is_short(vector: Tensor) -> bool:
    return type(vector) is Tensor and vector.ndim == 1 and len(vector) <= LONGEST_VECTOR


def _is_scalar(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or value.ndim > 1 or value.is_nested:
        return False
    return value.numel() == 1 and not value.is_complex()


def _operation(name: str, *operands: Any) -> Operation:
    formulas = [operand for operand in operands if not isinstance(operand, float)]
    is_linear = name in _LINEAR and (name != "mul" or len(formulas) == 1)
    is_sum = is_linear and all(formula.is_sum for formula in formulas)
    is_limited_sum = name in ("maximum", "minimum") and formulas[0].is_sum
    size = 1 + sum(formula.size for formula in formulas)
    return Operation(name, operands, size, is_sum or is_limited_sum)


_OBSERVERS: dict[str, Callable[[Tracer, str, Arguments, Any], None]] = {
    **dict.fromkeys(["item", "__float__"], Tracer._note_number),
    **dict.fromkeys(["register_hook", "retain_grad"], Tracer._note_hook),
    **dict.fromkeys("__getitem__ select unbind split chunk".split(), Tracer._note_part),
    "__setitem__": Tracer._note_element,
}
_HANDLERS: dict[str, Callable[[Tracer, str, Arguments, Options, Tensor], None]] = {
    **dict.fromkeys(_ARITHMETIC, Tracer._note_arithmetic),
    **dict.fromkeys(_COPIES, Tracer._note_copy),
    **dict.fromkeys(LOSSES, Tracer._note_loss),
    **dict.fromkeys(_CHECKS, Tracer._note_check),
    **dict.fromkeys(["clamp", "clip"], Tracer._note_clamp),
    **dict.fromkeys(["stack", "cat", "concat", "hstack"], Tracer._note_stack),
    **dict.fromkeys(["mean", "nanmean", "sum", "count_nonzero"], Tracer._note_reduction),
    **dict.fromkeys(["tensor", "as_tensor"], Tracer._note_tensor),
    "masked_fill": Tracer._pass_on,
    "where": Tracer._note_where,
}
