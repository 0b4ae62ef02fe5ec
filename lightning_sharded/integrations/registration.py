"""Telling all of Lightning's registries the strategy's names."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_sharded.integrations.fabric.strategy import Sharded2DStrategy as ForFabric
from lightning_sharded.integrations.names import register_names
from lightning_sharded.integrations.trainer.strategy import Sharded2DStrategy

TWINS_REGISTRY = "pytorch_lightning.strategies"


def register_everywhere() -> None:
    """Register the names with Fabric, and with the Trainer of either package."""
    Sharded2DStrategy.register_strategies()
    ForFabric.register_strategies()
    if TWINS_REGISTRY in sys.modules:
        _register_twin(sys.modules[TWINS_REGISTRY])
    else:
        sys.meta_path.insert(0, _AwaitsTwin())


class _AwaitsTwin:
    """Registers the names if `pytorch_lightning` is imported later, and then removes itself.

    Importing it here would send the messages of `lightning.pytorch` to another logger.
    """

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != TWINS_REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_twin(module)
            sys.meta_path.remove(self)

        spec.loader.exec_module = execute_and_register
        found: ModuleSpec = spec
        return found


def _register_twin(strategies: ModuleType) -> None:
    register_names(strategies.StrategyRegistry, _make_twin)


def _make_twin(**arguments: Any) -> Any:
    """The second copy of the front end is loaded only for those who ask for it."""
    twin = importlib.import_module("lightning_sharded.integrations.twin")
    return twin.strategy.Sharded2DStrategy(**arguments)
