"""Keeping weights that have diverged from replacing a good checkpoint."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.shards import has_own_format
from lightning_sharded.tensors.upstream import local_of, tree_leaves

_STARTS_INFINITE = "_sharded2d_starts_infinite"


def note_infinite_weights(model: nn.Module) -> None:
    """Note the weights that hold an infinity on purpose, as a learned mask may. Call it first."""
    weights = _trained(model)
    for name, size in _largest_values(weights).items():
        vars(weights[name]).setdefault(_STARTS_INFINITE, math.isinf(size))


def saved_weights(checkpoint: Any, saved: nn.Module, everything: nn.Module) -> dict[str, Tensor]:
    """Return the trained weights of `saved`, and any others of which the checkpoint has aliases."""
    weights = _trained(saved)
    if everything is saved:
        return weights
    tensors = (v for v in tree_leaves(checkpoint) if type(v) is Tensor or isinstance(v, DTensor))
    addresses = {local_of(v).data_ptr() for v in tensors if v.layout == torch.strided}
    others = {n: w for n, w in _trained(everything).items() if local_of(w).data_ptr() in addresses}
    return weights | {name: weight for name, weight in others.items() if name not in weights}


def require_finite(weights: Mapping[str, Tensor], path: object) -> None:
    """Raise a CheckpointError if this rank's shard of a weight has NaN or a new infinity."""
    for name, size in _largest_values(weights).items():
        if math.isnan(size) or (math.isinf(size) and not vars(weights[name]).get(_STARTS_INFINITE)):
            raise CheckpointError(
                f"The weight {name} has {'NaN' if math.isnan(size) else 'an infinity'}, so {path} "
                "is not saved, and the earlier checkpoints are kept. Resume from one of those. To "
                "look into these weights, pass the model's state_dict() to torch.save."
            )


def _trained(model: nn.Module) -> dict[str, Tensor]:
    """Frozen weights may be packed integers, and buffers may hold NaN on purpose."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and not (has_own_format(weight) or is_lazy(weight))
    }


def _largest_values(weights: Mapping[str, Tensor]) -> dict[str, float]:
    """The largest absolute value in each shard. The host waits once for each device."""
    by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        own = local_of(weight).detach()
        if own.numel() and not own.is_meta:
            lowest, highest = torch.aminmax(own.abs() if own.is_complex() else own)
            by_device[own.device][name] = torch.maximum(-lowest, highest).double()
    found: dict[str, float] = {}
    for sizes in by_device.values():
        found.update(zip(sizes, torch.stack(list(sizes.values())).tolist(), strict=True))
    return found
