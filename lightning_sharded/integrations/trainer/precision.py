"""Lightning's precision plugins clip and look for overflow as if each rank held all gradients."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.integrations.trainer.upstream import check_overflow_with
from lightning_sharded.optim.clipping import clip_by_norm, clip_by_value
from lightning_sharded.sharding.options import Engine

SUPPORTED = (MixedPrecision, HalfPrecision, DoublePrecision)
TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}


def require_supported(plugin: Precision) -> None:
    converts = type(plugin).convert_module is not Precision.convert_module
    if converts and not isinstance(plugin, SUPPORTED):
        raise ValueError(
            f"{type(plugin).__name__} replaces or wraps layers, which cannot be sharded then. Use "
            'precision="32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true" or "64-true".'
        )


def require_converted(plugin: Precision, model: nn.Module) -> None:
    """A model is cast once, before it is sharded."""
    wanted = TRUE_DTYPES.get(plugin.precision)
    found = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if wanted is not None and found - {wanted}:
        raise ValueError(
            f"This model is already sharded in {found.pop()}, and cannot change to "
            f"{plugin.precision}. Build the model again and pass a checkpoint as ckpt_path."
        )


def autocast_dtype(plugin: Precision) -> torch.dtype | None:
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(plugin.precision)


def adapt_precision(plugin: Precision, engine: Engine) -> None:
    """The plugin keeps its class, whose name is its key in a checkpoint."""

    def parameters_of(optimizer: Optimizer) -> list[Tensor]:
        return [p for group in engine.optimizer_parameters(optimizer) for p in group]

    def clipper(clip: Callable[..., None]) -> Callable[..., None]:
        return lambda optimizer, clip_val: clip(engine, parameters_of(optimizer), clip_val)

    for name, clip in (("clip_grad_by_norm", clip_by_norm), ("clip_grad_by_value", clip_by_value)):
        if getattr(type(plugin), name) is getattr(Precision, name):
            setattr(plugin, name, clipper(clip))

    def unscale(original: Callable[..., Any], optimizer: Optimizer, *args: Any) -> Any:
        stand_ins = []
        with engine.writing("the unscaling of gradients"):
            for shard in engine.gradient_shards(parameters_of(optimizer)):
                stand_ins.append(shard.values.detach())
                stand_ins[-1].grad = shard.values
            found = original(SimpleNamespace(param_groups=[{"params": stand_ins}]), *args)
        overflow = torch.zeros((), device=engine.mesh.device)
        for flag in found.values():
            overflow += flag.to(overflow.device)
        with engine.mesh.own_world_collectives():
            dist.all_reduce(overflow, dist.ReduceOp.MAX)
        return {overflow.device: overflow}

    if (scaler := getattr(plugin, "scaler", None)) is not None:
        check_overflow_with(scaler, unscale)
