"""The private names of Fabric that we use. Each has a test."""

import contextlib
import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn

from lightning_sharded.compatibility.check import require_behaviour
from lightning_sharded.init.aliases import restoring_aliases

S = TypeVar("S", bound=DDPStrategy)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return self._strategy.accumulating() if enabled else contextlib.nullcontext()


def allow_no_backward_sync(strategy: DDPStrategy) -> None:
    """Make `fabric.no_backward_sync` the context that the strategy's `accumulating()` returns."""
    strategy._backward_sync_control = _SyncControl(strategy)


def has_checkpoint_io(strategy: DDPStrategy) -> bool:
    """Whether the user gave a plugin. The public property makes one up if there is none."""
    return strategy._checkpoint_io is not None


def start_method_of(strategy: DDPStrategy) -> str:
    """Return the `start_method` that the strategy was given."""
    return strategy._start_method


def _variables_of_caller(*methods: Any) -> dict[str, Any] | None:
    """Fabric does not tell a strategy why it calls, or with which arguments. Only its frame can."""
    codes = [inspect.unwrap(method).__code__ for method in methods]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals for frame in frames if frame.f_code in codes), None)


def _variable_of_caller(name: str, *methods: Any) -> Any:
    if (variables := _variables_of_caller(*methods)) is None:
        return None
    require_behaviour(name in variables, "lightning", f"{methods[0].__qualname__} having {name}")
    return variables[name]


def is_being_set_up(module: nn.Module) -> bool:
    """Whether `fabric.setup` is moving this module, and not the user's own `fabric.to_device`."""
    return _variable_of_caller("module", Fabric.setup, Fabric.setup_module) is module


def may_divide_loader() -> bool:
    """Whether `fabric.setup_dataloaders` is running, with `use_distributed_sampler` on."""
    return bool(_variable_of_caller("use_distributed_sampler", Fabric.setup_dataloaders))


def compile_arguments() -> dict[str, Any] | None:
    """Inside `fabric.setup`, return those of the `torch.compile` that it took off the module.

    Fabric compiles what the strategy returns, with this very dict.
    """
    arguments: dict[str, Any] | None
    arguments = _variable_of_caller("compile_kwargs", Fabric.setup, Fabric.setup_module)
    return arguments


def with_launch_hook(cls: type[S]) -> type[S]:
    """Decorate a strategy class, so that Fabric calls more of its methods.

    Its constructor calls `before_launch()`. In each rank, `fabric.launch` calls `run_in_rank(run)`.
    It returns what `result_of_launch` makes of that result.
    """

    def configure_launcher(strategy: Any) -> None:
        strategy.before_launch()
        DDPStrategy._configure_launcher(strategy)
        launcher = strategy.launcher
        launcher.launch = partial(_launch, strategy, partial(type(launcher).launch, launcher))

    cls._configure_launcher = configure_launcher  # type: ignore[assignment, method-assign]
    return cls


def _launch(strategy: Any, launch: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if start_method_of(strategy) == "spawn":
        function = restoring_aliases(function, (args, kwargs))
    returned = launch(partial(_run_in_rank, strategy, function), *args, **kwargs)
    return strategy.result_of_launch(returned)


def _run_in_rank(strategy: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return strategy.run_in_rank(partial(function, *args, **kwargs))
