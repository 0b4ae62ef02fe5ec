"""Exporting a checkpoint as the plain file that stock Lightning saves."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.optimizer_keys import with_ids
from lightning_sharded.checkpoint.read import LOAD_ATTEMPTS, open_checkpoint
from lightning_sharded.checkpoint.storage.commit import Transaction, naming_the_file
from lightning_sharded.checkpoint.storage.files import CheckpointReplacedError, replaced
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import with_all_loaded
from lightning_sharded.init.unread import Unread
from lightning_sharded.tensors.shards import fill_from_whole


def load_full_checkpoint(
    path: str | os.PathLike[str],
    *,
    weights_only: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Read a checkpoint as the plain dict that Lightning saves on one device.

    It needs no process group, and one process may call it alone.

    Args:
        path: Any checkpoint that the strategy resumes from, as a path or an fsspec URL.
        weights_only: With the default, `True`, loading runs no code from the checkpoint. Pass
            `False` for one that you trust and that holds objects of your own classes.
        storage_options: Options for fsspec, such as the endpoint of an object store. The default,
            `None`, passes none.

    Returns:
        The dict, with keys such as `"state_dict"` and `"optimizer_states"`. Its tensors are whole,
            and all in this process's memory. Those that `save_frozen=False` left out are missing.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        CheckpointError: If the checkpoint is damaged or of an unknown kind, or needs
            `weights_only=False`. It is a `RuntimeError`.
    """
    location = Location.of(path, storage_options)
    for _ in range(LOAD_ATTEMPTS):
        checkpoint = open_checkpoint(location, weights_only)
        with contextlib.suppress(CheckpointReplacedError):
            return with_ids(with_all_loaded(checkpoint))
        del checkpoint  # It holds what was read so far.
    raise replaced(location)


def weights_under(path: str, state: dict[str, Any]) -> dict[str, Unread]:
    """Return a submodule's tensors, named without its path. Tied ones share their `read`."""
    prefix = f"{path}." if path else ""
    tensors = {canonical(name): value for name, value in state.items() if isinstance(value, Tensor)}
    reads = {id(value): partial(_read, value) for value in tensors.values()}
    return {
        name.removeprefix(prefix): Unread(
            torch.empty(value.shape, dtype=value.dtype, device="meta"), reads[id(value)]
        )
        for name, value in tensors.items()
        if name.startswith(prefix)
    }


def _read(value: Tensor) -> Tensor:
    """A stored tensor would keep what its own `materialize` has read."""
    return fill_from_whole(torch.empty(value.shape, dtype=value.dtype), value)


def write_plain(checkpoint: dict[str, Any], target: Location) -> None:
    """Write a checkpoint of whole tensors as one `torch.save` file, atomically."""
    write_single_file(target, lambda file: torch.save(checkpoint, file))


def write_single_file(target: Location, write: Callable[[IO[bytes]], object]) -> None:
    """Have `write` fill a new file, which then replaces `target` atomically."""
    transaction = Transaction(target, single_file=True)
    try:
        with naming_the_file(transaction.draft), transaction.new_file() as file:
            write(file)
        transaction.commit_draft()
    finally:
        transaction.close()
