"""Exporting the weights of a checkpoint as one safetensors file."""

import shutil
import tempfile
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lightning_sharded.checkpoint.export.plain import write_single_file
from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.shards import fill_from_whole


def write_safetensors(
    checkpoint: dict[str, Any], target: Location, prefix: str = "", dtype: torch.dtype | None = None
) -> None:
    """Write the weights under `prefix`, named without it. A tied weight stands under each name."""
    prefix = prefix.strip(".") + "." if prefix.strip(".") else ""
    weights = {
        canonical(k): v for k, v in checkpoint["state_dict"].items() if isinstance(v, Tensor)
    }
    tensors = {
        name.removeprefix(prefix): _own_copy(value, dtype)
        for name, value in weights.items()
        if name.startswith(prefix)
    }
    if not tensors:
        starts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in weights))
        raise CheckpointError(
            f'No weight starts with "{prefix}". Their names start with: {starts}.'
        )
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/weights", metadata={"format": "pt"})
        with open(f"{folder}/weights", "rb") as source:
            write_single_file(target, lambda file: shutil.copyfileobj(source, file))


def _own_copy(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    wanted = dtype if dtype is not None and value.is_floating_point() else value.dtype
    return fill_from_whole(torch.empty(value.shape, dtype=wanted), value)
