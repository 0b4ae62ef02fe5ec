"""`torch.load`, with errors that name the file and the fix."""

import io
import pickle
import re
from typing import Any

import torch

from lightning_sharded.checkpoint.manifest import CheckpointError


def load_pickled(source: str | bytes, name: object, weights_only: bool) -> Any:
    """A path is mapped into memory, so that only what is used gets read."""
    mapped = isinstance(source, str)
    file = source if isinstance(source, str) else io.BytesIO(source)
    try:
        return torch.load(file, "cpu", weights_only=weights_only, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        if weights_only and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise needs_trust(name, found[1]) from None
        if isinstance(error, PermissionError):
            raise
        raise CheckpointError(f"{name} is damaged, or is not a checkpoint.") from error


def needs_trust(name: object, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name} refers to {what}, and loading that could run code from the file. If you trust "
        "the file, pass weights_only=False: to the Trainer call, to ShardedCheckpointIO or to "
        "this function (on the command line, --trust or --weights_only=false)."
    )
