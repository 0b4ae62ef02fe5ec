"""The dtypes of a run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Dtypes:
    """What a front end's precision setting means for the runtime. By default nothing is cast."""

    parameters: torch.dtype | None = None  # for true precision
    autocast: torch.dtype | None = None  # for mixed precision, which the caller turns on
    convert: Callable[[nn.Module], object] | None = None  # in place of `model.to(parameters)`


def require_converted(model: nn.Module, dtypes: Dtypes, setting: str) -> None:
    """Raise a ValueError if `setting` asks to cast a model that is already sharded."""
    found = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if dtypes.parameters is not None and found - {dtypes.parameters}:
        raise ValueError(
            f"This model is already sharded in {found.pop()}, and cannot change to "
            f"{setting}. Build the model again and pass a checkpoint as ckpt_path."
        )
