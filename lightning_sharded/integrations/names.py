"""The names by which a Trainer or Fabric can ask for the strategy."""

from collections.abc import Callable
from typing import Any

ARGUMENTS_BY_NAME = {
    "sharded2d": {"engine": "fsdp2"},
    "sharded2d_zero3": {"engine": "zero3"},
    "sharded2d_spawn": {"start_method": "spawn"},
    "sharded2d_notebook": {"start_method": "fork"},
}


def register_names(registry: Any, make_strategy: Callable[..., Any]) -> None:
    """Add all the names to one of Lightning's strategy registries."""
    for name, arguments in ARGUMENTS_BY_NAME.items():
        description = f"Tensor parallelism on a DTensor mesh, with sharding and {arguments}"
        registry.register(name, make_strategy, description, override=True, **arguments)


def describe_class(strategy: object, front_end: str) -> str:
    """Return a strategy's repr. Lightning prints it when it rejects another package's class."""
    return (
        f"<{type(strategy).__name__} for {front_end}. Import it from lightning_sharded for "
        "lightning.pytorch, or from lightning_sharded.pytorch_lightning or "
        "lightning_sharded.fabric>"
    )
