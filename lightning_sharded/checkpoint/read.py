"""Opening any checkpoint that we read, as a Lightning checkpoint dict with lazy tensors."""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.importers.formats import importer_for
from lightning_sharded.checkpoint.manifest import (
    LARGEST_MANIFEST,
    MANIFEST,
    Chunk,
    Manifest,
    parse_manifest,
)
from lightning_sharded.checkpoint.storage.files import CheckpointReplacedError, SaveFiles, replaced
from lightning_sharded.checkpoint.storage.folders import backups_of
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import StoredChunk, StoredTensor, with_all_loaded
from lightning_sharded.checkpoint.tree import PLACEHOLDER, STATE_KEYS, Path, map_leaves
from lightning_sharded.checkpoint.unpickle import load_mapped, load_pickled
from lightning_sharded.comm.agreement import gather_objects, share_errors
from lightning_sharded.init.errors import CheckpointError

LOAD_ATTEMPTS = 20
FINGERPRINT_BYTES = 2**16


class Opened(NamedTuple):
    """A checkpoint dict, and which save it comes from."""

    save: str  # tells saves apart, and is the same on every host
    checkpoint: Any


def locate(location: Location) -> Location:
    """Return the checkpoint's location, or its backup's if a save was killed while replacing it.

    Raises a FileNotFoundError if there is neither.
    """
    if location.leads_somewhere():
        return location
    if backups := backups_of(location):
        return backups[-1]
    if location.leads_somewhere():  # Another job committed between the two looks.
        return location
    raise FileNotFoundError(f"There is no checkpoint at {location}.")


def open_checkpoint(
    location: Location,
    weights_only: bool,
    group: dist.ProcessGroup | None = None,
    needs_weights: bool = True,
) -> dict[str, Any]:
    """Return a checkpoint of any kind as a dict. Weights and optimizer state stay on disk.

    It is a collective over `group`, whose ranks all get the same save. With None it needs no group.
    `weights_only=False` lets the file run code. Without `needs_weights`, any saved dict will do.
    """
    for _ in range(LOAD_ATTEMPTS):
        opened = share_errors(lambda: _open_unless_replaced(location, weights_only), group)
        saves = gather_objects(opened.save if opened else None, group)
        if opened and len(set(saves)) == 1:
            checkpoint: dict[str, Any] = opened.checkpoint
            if not isinstance(checkpoint, dict) or (
                needs_weights and "state_dict" not in checkpoint
            ):
                raise CheckpointError(
                    f'{location} is not a Lightning checkpoint: it has no "state_dict".'
                )
            return checkpoint
        del opened  # Its descriptors are needed for the next attempt.
    raise CheckpointError(
        f"{location} did not hold one and the same checkpoint for all ranks in {LOAD_ATTEMPTS} "
        "attempts to open it. Load a checkpoint that no running job saves to, from a folder that "
        "all nodes share."
    )


def _open_unless_replaced(location: Location, weights_only: bool) -> Opened | None:
    before = _revision(location)
    try:
        return _open(locate(location), weights_only)
    except CheckpointReplacedError:
        return None
    except Exception:
        if _revision(location) == before:
            raise
        return None


def _revision(location: Location) -> object:
    """Changes with each commit and removal."""
    try:
        found = locate(location)
        return found.path, (found if found.is_file() else found / MANIFEST).revision()
    except OSError:
        return None


def _open(location: Location, weights_only: bool) -> Opened:
    if location.is_file():
        return _read_file(location, weights_only)
    if (importer := importer_for(location)) is not None:
        return Opened(importer.name, importer.read(location, weights_only))
    return _read_folder(location, weights_only)


def _read_file(file: Location, weights_only: bool) -> Opened:
    before = file.revision()
    checkpoint = load_mapped(file, weights_only)
    # torch.save ends a file with a digest of all its records' checksums.
    tail = file.read_bytes(max(file.size() - FINGERPRINT_BYTES, 0))
    if file.revision() != before:  # torch.load opens the path twice, and may have got two files.
        raise replaced(file)
    return Opened(f"file {zlib.crc32(tail)}", checkpoint)


def read_manifest(folder: Location) -> Manifest:
    """Return the manifest of one of our folders, or raise a CheckpointError."""
    file = folder / MANIFEST
    if not file.is_file():
        raise CheckpointError(
            f"{folder} is not a checkpoint, or its save never finished: it has no {MANIFEST}."
        )
    if file.size() > LARGEST_MANIFEST:
        raise CheckpointError(f"{file} is damaged: no manifest is larger than 1 GiB.")
    return parse_manifest(file.read_bytes(), str(file))


def verify(folder: Location, manifest: Manifest) -> None:
    """Read every byte of the checkpoint, and raise a CheckpointError if a checksum is wrong."""
    files = SaveFiles(folder, manifest)
    chunks = (chunk for entry in manifest.tensors.values() for chunk in entry.chunks)
    for _ in files.read_all([manifest.rest, *(chunk.extent for chunk in chunks)]):
        pass


def _stored_chunk(files: SaveFiles, chunk: Chunk, dtype: torch.dtype) -> StoredChunk:
    def read() -> Tensor:
        return files.read(chunk.extent).view(dtype).view(chunk.sizes)

    return StoredChunk(chunk.offsets, chunk.sizes, read, (files, chunk.extent))


def _read_folder(folder: Location, weights_only: bool) -> Opened:
    manifest = read_manifest(folder)
    files = SaveFiles(folder, manifest)
    tensors = {
        key: StoredTensor(
            entry.shape,
            entry.dtype,
            [_stored_chunk(files, chunk, entry.dtype) for chunk in entry.chunks],
        )
        for key, entry in manifest.tensors.items()
    }

    def restore(_: Path, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value[PLACEHOLDER] not in tensors:
            raise CheckpointError(f"{folder / MANIFEST} lacks the tensor {value[PLACEHOLDER]}.")
        return tensors[value[PLACEHOLDER]]

    rest = files.read(manifest.rest).numpy().tobytes()
    unpickled = load_pickled(rest, folder / manifest.rest.file, weights_only)
    checkpoint = map_leaves(restore, unpickled)
    if isinstance(checkpoint, dict):
        # Hooks and callbacks keep what they are given, past the life of the files.
        others = {key: value for key, value in checkpoint.items() if key not in STATE_KEYS}
        checkpoint.update(with_all_loaded(others))
    return Opened(manifest.rest.file, checkpoint)
