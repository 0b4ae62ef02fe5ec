"""The other programs' folders that we read. To add one, write its module and list it here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_sharded.checkpoint.importers.dcp import is_dcp_folder, read_dcp_folder
from lightning_sharded.checkpoint.importers.deepspeed import (
    is_deepspeed_folder,
    read_deepspeed_folder,
)
from lightning_sharded.checkpoint.storage.location import Location


class Importer(NamedTuple):
    """How to tell one kind of folder, and how to read it."""

    name: str
    recognizes: Callable[[Location], bool]
    # It takes the folder and `weights_only`, and returns a Lightning checkpoint dict. Large tensors
    # should be `StoredTensor`s, so that each rank reads only its share.
    read: Callable[[Location, bool], dict[str, Any]]


IMPORTERS = (
    Importer("dcp", is_dcp_folder, read_dcp_folder),
    Importer("deepspeed", is_deepspeed_folder, read_deepspeed_folder),
)


def importer_for(folder: Location) -> Importer | None:
    """Return the importer that recognizes the folder, if there is one."""
    return next((importer for importer in IMPORTERS if importer.recognizes(folder)), None)
