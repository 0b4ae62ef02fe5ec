"""Opening any checkpoint that we read, as a Lightning checkpoint dict with lazy tensors."""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.commit import stand_in_for
from lightning_sharded.checkpoint.dcp_import import is_dcp_folder, read_dcp_folder
from lightning_sharded.checkpoint.deepspeed_import import is_deepspeed_folder, read_deepspeed_folder
from lightning_sharded.checkpoint.location import Location
from lightning_sharded.checkpoint.manifest import (
    LARGEST_MANIFEST,
    MANIFEST,
    CheckpointError,
    Chunk,
    Extent,
    Manifest,
    parse_manifest,
)
from lightning_sharded.checkpoint.stored import StoredChunk, StoredTensor, loaded
from lightning_sharded.checkpoint.tree import PLACEHOLDER, STATE_KEYS, Path, map_leaves
from lightning_sharded.checkpoint.unpickle import load_mapped, load_pickled


def locate(location: Location) -> Location:
    if location.is_file() or location.is_dir():
        return location
    if stand_in_for(location).exists():
        return stand_in_for(location)
    raise FileNotFoundError(f"There is no checkpoint at {location}.")


def open_checkpoint(location: Location, weights_only: bool) -> dict[str, Any]:
    """Weights and optimizer state stay on disk until used. Needs no process group."""
    location = locate(location)
    if location.is_file():
        checkpoint = load_mapped(location, weights_only)
    elif is_dcp_folder(location):
        checkpoint = read_dcp_folder(location, weights_only)
    elif is_deepspeed_folder(location):
        checkpoint = read_deepspeed_folder(location, weights_only)
    else:
        checkpoint = _read_folder(location, weights_only)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise CheckpointError(f'{location} is not a Lightning checkpoint: it has no "state_dict".')
    return checkpoint


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    if not file.is_file():
        raise CheckpointError(
            f"{folder} is not a checkpoint, or its save never finished: it has no {MANIFEST}."
        )
    if file.size() > LARGEST_MANIFEST:
        raise CheckpointError(f"{file} is damaged: no manifest is larger than 1 GiB.")
    with file.open("rb") as stream:
        return parse_manifest(stream.read(), str(file))


def require_files(folder: Location, manifest: Manifest) -> None:
    present = set(folder.names())
    for name, size in manifest.files.items():
        if name not in present:
            raise CheckpointError(f"{folder / name} is missing.")
        if (found := (folder / name).size()) != size:
            raise CheckpointError(f"{folder / name} has {found} bytes, and should have {size}.")


def verify(folder: Location, manifest: Manifest) -> None:
    require_files(folder, manifest)
    chunks = (chunk for entry in manifest.tensors.values() for chunk in entry.chunks)
    for extent in (manifest.rest, *(chunk.extent for chunk in chunks)):
        read_extent(folder, extent)


def read_extent(folder: Location, extent: Extent) -> Tensor:
    raw = torch.empty(extent.length, dtype=torch.uint8, device="cpu")
    with (folder / extent.file).open("rb") as file:
        file.seek(extent.start)
        length = file.readinto(raw.numpy().data)  # type: ignore[attr-defined]
    if length != extent.length or zlib.crc32(raw.numpy().data) != extent.crc32:
        raise CheckpointError(
            f"{folder / extent.file} is damaged, or belongs to another save: the checksum of the "
            f"{extent.length} bytes from {extent.start} is wrong."
        )
    return raw


def _read_chunk(folder: Location, chunk: Chunk, dtype: torch.dtype) -> Tensor:
    return read_extent(folder, chunk.extent).view(dtype).view(chunk.sizes)


def _read_folder(folder: Location, weights_only: bool) -> Any:
    manifest = read_manifest(folder)
    require_files(folder, manifest)
    tensors = {
        key: StoredTensor(
            entry.shape,
            entry.dtype,
            [
                StoredChunk(c.offsets, c.sizes, partial(_read_chunk, folder, c, entry.dtype))
                for c in entry.chunks
            ],
        )
        for key, entry in manifest.tensors.items()
    }

    def restore(path: Path, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value[PLACEHOLDER] not in tensors:
            raise CheckpointError(f"{folder / MANIFEST} lacks the tensor {value[PLACEHOLDER]}.")
        tensor = tensors[value[PLACEHOLDER]]
        # Hooks and callbacks keep what they are given, past the life of the files.
        return tensor if path[0] in STATE_KEYS else loaded(tensor)

    rest = read_extent(folder, manifest.rest).numpy().tobytes()
    return map_leaves(restore, load_pickled(rest, folder / manifest.rest.file, weights_only))
