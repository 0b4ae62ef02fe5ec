"""Parameters that every rank of a model-parallel group holds whole, and that must stay equal."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_sharded.tensors.replicas import average_gradients, broadcast_from_first
from lightning_sharded.tensors.upstream import call_when_backward_ends, current_backward, local_of
from lightning_sharded.tensors.whole.proxies import Proxy

MARK = "_sharded2d_mark"


@dataclass(eq=False)
class _Mark:
    """A sum is taken as the mean of gradients scaled on arrival, so it holds under accumulation."""

    reduce: str
    group: dist.ProcessGroup | None
    hook: RemovableHandle | None = None
    by_plan: bool = False  # The plan's marks are checked, so the user's leave them as they are.
    # Set in plain torch.distributed. Under the strategy, the engine says when backward is over.
    reducer: "_GroupReducer | None" = None

    def on_gradient(self, grad: Tensor) -> Tensor:
        if self.reducer is not None:
            self.reducer.reduce_when_backward_ends()
        return grad * self.group.size() if self.reduce == "sum" and self.group else grad

    on_gradient.runs_on_each_rank = True  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of a parameter has no hooks, so it has no mark.


class _GroupReducer:
    """All that is marked for one group, in the order of marking."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.members: list[weakref.ref[Tensor]] = []
        self._group = weakref.ref(group)
        self._queued_for = -1

    def reduce_when_backward_ends(self) -> None:
        if self._queued_for != current_backward():
            self._queued_for = current_backward()
            call_when_backward_ends(self._reduce)

    def _reduce(self) -> None:
        alive = (reference() for reference in self.members)
        members = [p for p in alive if (mark := mark_of(p)) and mark.reducer is self]
        if members and (group := self._group()) is not None:
            parameters = [p for p in dict.fromkeys(members) if p is not None]
            average_gradients(parameters, group, parameters[0].device)


_REDUCERS: weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupReducer] = weakref.WeakKeyDictionary()


def mark_shared(
    module_or_parameter: nn.Module | nn.Parameter,
    *,
    reduce: Literal["sum", "mean"],
    recurse: bool = True,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Declare that every rank of a group holds these parameters whole, and keep them equal.

    Their gradients are then reduced over the group at the end of each backward pass. You need it
    only for code that you parallelize yourself, since the plan finds such parameters in the blocks
    that it splits. All ranks of the group must call it, in the same order.

    Args:
        module_or_parameter: A parameter, or a module whose parameters are meant.
        reduce: `"sum"` if each rank computes a part of the gradient, or `"mean"` if each computes
            all of it. It has no default, since the wrong one raises no error.
        recurse: With the default, `True`, the parameters of a module's children are marked too.
        group: The default, `None`, means the strategy's tensor-parallel ranks: call it in
            `__init__` or `configure_model`. With a process group it works in plain
            `torch.distributed`, and the values of the group's first rank are copied to the others.

    Raises:
        ValueError: If `reduce` is neither `"sum"` nor `"mean"`.
        TypeError: If the first argument is neither a module nor a parameter.
        RuntimeError: If the model is already sharded.
    """
    if reduce not in ("sum", "mean"):
        raise ValueError(
            f'reduce={reduce!r} is unknown. Use "sum" if each rank finds a part of the gradient, '
            'or "mean" if each finds all of it.'
        )
    parameters = [p for p in _parameters_of(module_or_parameter, recurse) if _can_mark(p)]
    for parameter in parameters:
        if isinstance(parameter, Proxy):
            raise RuntimeError(
                "The model is already sharded. Call mark_shared in __init__ or configure_model."
            )
        _set_mark(parameter, _Mark(reduce, group))
    if group is not None and parameters:
        broadcast_from_first(parameters, group, parameters[0].device)
        reducer = _REDUCERS.setdefault(group, _GroupReducer(group))
        for parameter in parameters:
            getattr(parameter, MARK).reducer = reducer
            reducer.members.append(weakref.ref(parameter))


def unmark_shared(module_or_parameter: nn.Module | nn.Parameter, recurse: bool = True) -> None:
    """Undo `mark_shared`. A parameter with no mark, or one that the plan marked, is left alone.

    All ranks that marked the parameters must call it.

    Args:
        module_or_parameter: A parameter, or a module whose parameters are meant.
        recurse: With the default, `True`, the parameters of a module's children are meant too.

    Raises:
        TypeError: If the first argument is neither a module nor a parameter.
    """
    for parameter in _parameters_of(module_or_parameter, recurse):
        if (mark := mark_of(parameter)) is not None and not mark.by_plan:
            if mark.hook is not None:
                mark.hook.remove()
            delattr(parameter, MARK)


def mark_for_plan(parameter: nn.Parameter, group: dist.ProcessGroup) -> None:
    """Mark a whole parameter of a split block, whose gradient the group then averages.

    The block scales the gradient of its own use, where that is a part of a sum.
    """
    if _can_mark(parameter):
        _set_mark(parameter, _Mark("mean", group, by_plan=True))


def _can_mark(parameter: nn.Parameter) -> bool:
    mark = mark_of(parameter)
    return (parameter.is_floating_point() or parameter.is_complex()) and not (mark and mark.by_plan)


def _set_mark(parameter: nn.Parameter, mark: _Mark) -> None:
    unmark_shared(parameter)
    trainable = parameter.requires_grad  # A frozen parameter takes no hook, but may thaw later.
    mark.hook = parameter.requires_grad_().register_hook(mark.on_gradient)
    parameter.requires_grad_(trainable)
    setattr(parameter, MARK, mark)


def is_marked(parameter: Tensor) -> bool:
    """Whether the user or the plan has marked the parameter as shared."""
    return mark_of(parameter) is not None


class SharedParameters:
    """The marked parameters of one sharded model."""

    def __init__(self, model: nn.Module, tp_group: dist.ProcessGroup, device: torch.device) -> None:
        self._model, self._tp_group, self._device = model, tp_group, device
        self._by_group: dict[dist.ProcessGroup, list[Tensor]] = {}

    def collect(self) -> None:
        """Take over the marks made so far. Call it again after the parameters were replaced."""
        self._by_group = {}
        for parameter in self._model.parameters():
            if (mark := mark_of(parameter)) is not None:
                mark.group, mark.reducer = mark.group or self._tp_group, None
                if local_of(parameter).numel():
                    self._by_group.setdefault(mark.group, []).append(parameter)

    def reduce(self, are_alike: bool) -> None:
        """Average the marked parameters' gradients over their groups, by `average_gradients`."""
        for group, parameters in self._by_group.items():
            marked = [parameter for parameter in parameters if is_marked(parameter)]
            average_gradients(marked, group, self._device, are_alike)


def mark_of(parameter: Tensor | None) -> _Mark | None:
    """Return the parameter's mark, or None."""
    mark: _Mark | None = getattr(parameter, MARK, None)
    return mark


def _parameters_of(target: nn.Module | nn.Parameter, recurse: bool) -> list[nn.Parameter]:
    if not isinstance(target, nn.Module | nn.Parameter):
        raise TypeError(f"Expected a module or a parameter, found {type(target).__name__}.")
    found: Iterable[nn.Parameter] = (
        target.parameters(recurse) if isinstance(target, nn.Module) else [target]
    )
    return list(found)
