"""Exporting the weights of a checkpoint as one safetensors file."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from lightning_sharded.checkpoint.export.description import NOTE
from lightning_sharded.checkpoint.export.dtypes import with_dtype
from lightning_sharded.checkpoint.export.folder import write_weights
from lightning_sharded.checkpoint.export.plain import weights_under, write_single_file
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread


def write_safetensors(
    checkpoint: dict[str, Any], target: Location, prefix: str = "", dtype: torch.dtype | None = None
) -> None:
    """Write the weights under `prefix`, named without it. A tied weight stands under each name."""
    prefix = prefix.strip(".") + "." if prefix.strip(".") else ""
    weights = _all_weights(checkpoint, dtype)
    chosen = {
        n.removeprefix(prefix): weight for n, weight in weights.items() if n.startswith(prefix)
    }
    if not chosen:
        starts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in weights))
        raise CheckpointError(
            f'No weight starts with "{prefix}". Their names start with: {starts}.'
        )
    with tempfile.TemporaryDirectory() as folder:
        write_weights(Path(folder, "weights"), chosen)
        with open(Path(folder, "weights"), "rb") as source:
            write_single_file(target, lambda file: shutil.copyfileobj(source, file))


def _all_weights(checkpoint: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Unread]:
    state = checkpoint["state_dict"]
    weights = with_dtype(weights_under("", state), dtype, None)
    models = checkpoint.get(OWN_KEY, {}).get(NOTE, {}).get("models", {})
    for path, description in models.items():
        own = with_dtype(weights_under(path, state), dtype, description)
        weights |= {f"{path}.{name}".lstrip("."): weight for name, weight in own.items()}
    return weights
