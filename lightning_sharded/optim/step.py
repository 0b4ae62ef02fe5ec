"""The wrapper around `optimizer.step`, which chooses what the update sees."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.optim.local_step import can_step_on_shards, on_shards
from lightning_sharded.optim.upstream import around_update

Closure = Callable[[], Any]


class Stepping(Protocol):
    """The engine's side of a step. All ranks call each method."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are as the update will find them."""

    def updating(
        self, optimizer: Optimizer, on_shards: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Surround a stretch of the optimizer's own code."""

    def global_loss(self, loss: Any) -> Any:
        """What a closure returns on one device."""


def adopt(optimizer: Optimizer, engine: Stepping) -> None:
    """Step hooks and closures see the real parameters. Outside its step, nothing changes."""
    own_step = optimizer.step

    @functools.wraps(own_step)  # A scheduler looks for its own mark on it.
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return _Step(optimizer, engine).run(own_step, args, kwargs)

    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


class _Step:
    def __init__(self, optimizer: Optimizer, engine: Stepping) -> None:
        self._optimizer, self._engine = optimizer, engine
        self._update = contextlib.ExitStack()
        self._depth = 0  # A subclass that calls super().step() runs the hooks again.

    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._update, around_update(self._optimizer, self._enter, self._exit) as has_hooks:
            if not has_hooks:  # as a wrapper that never calls Optimizer.__init__
                (_, *rest), kwargs = self._enter(self._optimizer, (self._optimizer, *args), kwargs)
                args = tuple(rest)
            return step(*args, **kwargs)

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        is_positional = len(args) > 1 and callable(args[1])
        closure = args[1] if is_positional else kwargs.get("closure")
        if can_step_on_shards(optimizer):
            closure = closure and _already_run(closure)
            self._start_update()
        elif closure is None:
            self._start_update()
        else:
            closure = functools.partial(self._between_updates, closure)
            self._start_update(may_use_shards=False)
        if is_positional:
            return (args[0], closure, *args[2:]), kwargs
        return args, kwargs if closure is None else kwargs | {"closure": closure}

    def _exit(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._update.close()

    def _start_update(self, may_use_shards: bool = True) -> None:
        optimizer = self._optimizer
        self._engine.before_update(optimizer)
        is_local = may_use_shards and can_step_on_shards(optimizer)
        self._update.enter_context(self._engine.updating(optimizer, is_local))
        if is_local:
            self._update.enter_context(on_shards(optimizer))

    def _between_updates(self, closure: Closure, *args: Any, **kwargs: Any) -> Any:
        """The optimizer may move the weights first, and may ask for the loss many times."""
        self._update.close()
        loss = closure(*args, **kwargs)
        self._start_update(may_use_shards=False)
        return self._engine.global_loss(loss)


def _already_run(closure: Closure) -> Closure:
    """The known optimizers call it first, and once."""
    with torch.enable_grad():
        loss = closure()
    return lambda: loss


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
