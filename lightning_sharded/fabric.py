"""The strategy for Fabric. The package's other public names serve there as they are."""

from lightning_sharded.integrations.fabric.strategy import Sharded2DStrategy

__all__ = ["Sharded2DStrategy"]
