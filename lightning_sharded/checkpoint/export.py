"""The way out: plain checkpoints and safetensors, with no process group."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lightning_sharded.checkpoint.commit import Transaction
from lightning_sharded.checkpoint.files import CheckpointReplacedError, replaced
from lightning_sharded.checkpoint.location import Location
from lightning_sharded.checkpoint.manifest import CheckpointError
from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.optimizer_keys import names_to_ids
from lightning_sharded.checkpoint.read import LOAD_ATTEMPTS, open_checkpoint
from lightning_sharded.checkpoint.stored import loaded
from lightning_sharded.checkpoint.tree import map_leaves
from lightning_sharded.shards import fill_from_whole


def load_full_checkpoint(
    path: str | os.PathLike[str],
    *,
    weights_only: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Read a checkpoint as the plain dict that stock Lightning saves on one device.

    Args:
        path: A checkpoint of ours or of Lightning's, as a path or an fsspec URL.
        weights_only: False lets a file that you trust run code.
        storage_options: For fsspec.
    """
    location = Location.of(path, storage_options)
    for _ in range(LOAD_ATTEMPTS):
        checkpoint = open_checkpoint(location, weights_only)
        with contextlib.suppress(CheckpointReplacedError):
            return with_ids(map_leaves(lambda _, value: loaded(value), checkpoint))
        del checkpoint  # It holds what was read so far.
    raise replaced(location)


def with_ids(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = [names_to_ids(s) for s in checkpoint["optimizer_states"]]
    return checkpoint


def write_plain(checkpoint: dict[str, Any], target: Location) -> None:
    _write_single_file(target, lambda file: torch.save(checkpoint, file))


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
            _write_single_file(target, lambda file: shutil.copyfileobj(source, file))


def _own_copy(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    wanted = dtype if dtype is not None and value.is_floating_point() else value.dtype
    return fill_from_whole(torch.empty(value.shape, dtype=wanted), value)


def _write_single_file(target: Location, write: Callable[[IO[bytes]], object]) -> None:
    transaction = Transaction(target, single_file=True)
    try:
        transaction.commit_file(write)
    finally:
        transaction.close()
