"""`torch.load`, with errors that name the file and the fix."""

import io
import pickle
import re
import tempfile
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError


class Record:
    """Takes the fields of another library's class, and none of its behaviour."""

    def __init__(self, *_: Any) -> None:
        pass


def load_mapped(file: Location, weights_only: bool, substitutes: Mapping[str, type] = {}) -> Any:
    """As `load_pickled`, for a file on any file system. A remote one is downloaded first."""
    if file.is_local:
        return load_pickled(file.path, file, weights_only, substitutes)
    with tempfile.TemporaryDirectory() as folder:  # The mapping outlives the name.
        file.fs.get_file(file.path, f"{folder}/download")
        return load_pickled(f"{folder}/download", file, weights_only, substitutes)


def load_pickled(
    source: str | bytes, name: object, weights_only: bool, substitutes: Mapping[str, type] = {}
) -> Any:
    """Return what `torch.save` wrote, from a path or from bytes. `name` is for messages.

    A path is mapped into memory, so that only what is used gets read. `substitutes` are the classes
    to use in place of those with these full names.
    """
    mapped = isinstance(source, str)
    file = source if isinstance(source, str) else io.BytesIO(source)

    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return substitutes.get(f"{module}.{name}") or super().find_class(module, name)

    reader = None if weights_only else SimpleNamespace(__name__="pickle", Unpickler=Trusting)
    try:
        with torch.serialization.safe_globals([(cls, key) for key, cls in substitutes.items()]):
            return torch.load(file, "cpu", reader, weights_only=weights_only, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError) as error:
        if weights_only and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise needs_trust(name, found[1]) from None
        if isinstance(error, PermissionError):
            raise
        raise CheckpointError(f"{name} is damaged, or is not a checkpoint.") from error


def needs_trust(name: object, what: str) -> CheckpointError:
    """Return the error for a file that refers to `what`, which could run code."""
    return CheckpointError(
        f"{name} refers to {what}, and loading that could run code from the file. If you trust "
        "the file, pass weights_only=False: to the Trainer call, to ShardedCheckpointIO or to "
        "this function (on the command line, --trust or --weights_only=false)."
    )
