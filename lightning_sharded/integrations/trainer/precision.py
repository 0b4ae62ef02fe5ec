"""Lightning's precision plugins clip and look for overflow as if each rank held all gradients."""

import copy
from typing import Any

import torch
from lightning.fabric.plugins import Precision as BasePrecision
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision

from lightning_sharded.optim.loss_scaling import share_overflow
from lightning_sharded.optim.upstream import without_overflow_check
from lightning_sharded.runtime.options.precision import Dtypes
from lightning_sharded.runtime.sharded_model import ShardedModel

SUPPORTED = (MixedPrecision, HalfPrecision, DoublePrecision)
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
CLIPPERS = ("clip_grad_by_norm", "clip_grad_by_value")


def require_supported(plugin: BasePrecision, supported: tuple[type, ...] = SUPPORTED) -> None:
    """Raise a ValueError if the plugin replaces or wraps layers."""
    converts = type(plugin).convert_module is not Precision.convert_module
    if converts and not isinstance(plugin, supported):
        raise ValueError(
            f"{type(plugin).__name__} replaces or wraps layers, which cannot be sharded then. Use "
            'precision="32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true" or "64-true".'
        )


def dtypes_of(plugin: BasePrecision) -> Dtypes:
    """Return what the plugin means for the runtime."""
    name = plugin.precision
    return Dtypes(TRUE_DTYPES.get(name), AUTOCAST_DTYPES.get(name), plugin.convert_module)


def adapt_precision(plugin: Precision, sharded: ShardedModel) -> None:
    """Have the plugin clip and unscale shards. It keeps its class, which a checkpoint names."""
    for name, clip in zip(CLIPPERS, (sharded.clip_by_norm, sharded.clip_by_value), strict=True):
        if getattr(type(plugin), name) is getattr(Precision, name):
            setattr(plugin, name, clip)
    if (scaler := getattr(plugin, "scaler", None)) is not None:
        share_overflow(scaler, sharded.manager)


def unadapted(plugin: Any) -> Any:
    """Return a copy of the plugin that is tied to no model."""
    plain = copy.copy(plugin)
    for name in CLIPPERS:
        vars(plain).pop(name, None)
    if getattr(plain, "scaler", None) is not None:
        plain.scaler = without_overflow_check(plain.scaler)
    return plain
