"""Giving a model's parameters their values."""

from collections.abc import Collection

import torch
from torch import nn

from lightning_sharded.init.materialize import materialize_in_place, prepare_values
from lightning_sharded.sharding.backends.choice import parallelizes_itself


def prepare_model_values(
    model: nn.Module, device: torch.device, dtype: torch.dtype | None, loaded: Collection[str]
) -> None:
    if parallelizes_itself(model):
        materialize_in_place(model, device)
    else:
        prepare_values(model, dtype, loaded)
