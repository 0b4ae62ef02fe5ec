"""Opening any checkpoint that we read, as a Lightning checkpoint dict with lazy tensors."""

import hashlib
import zlib
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.file.index import read_index
from lightning_sharded.checkpoint.format.chunks import Extent, Lookup
from lightning_sharded.checkpoint.format.manifest import (
    LARGEST_MANIFEST,
    MANIFEST,
    Manifest,
    parse_manifest,
)
from lightning_sharded.checkpoint.importers.formats import importer_for
from lightning_sharded.checkpoint.storage.files import CheckpointReplacedError, SaveFiles, replaced
from lightning_sharded.checkpoint.storage.folders import backups_of
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.retries import with_retries
from lightning_sharded.checkpoint.stored import StoredTensor, with_all_loaded
from lightning_sharded.checkpoint.tree import (
    CURRENT_WEIGHTS,
    PLACEHOLDER,
    STATE_KEYS,
    Path,
    map_leaves,
)
from lightning_sharded.checkpoint.unpickle import load_mapped, load_pickled
from lightning_sharded.comm.agreement import share_errors, values_agree
from lightning_sharded.init.errors import CheckpointError

LOAD_ATTEMPTS = 20
FINGERPRINT_BYTES = 2**16
CHUNKS_VERIFIED_TOGETHER = 2**18  # A large job has too many to list them all.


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
    location.refresh()
    if location.leads_somewhere():  # Another job or host has just committed it.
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
        opened = share_errors(lambda: _open_unless_replaced(location, weights_only, group), group)
        is_same_save = group is None or values_agree(_number_for(opened), group)
        if opened and is_same_save:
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


def _number_for(opened: Opened | None) -> int:
    """A number that tells saves apart."""
    if opened is None:
        return -1
    return int.from_bytes(hashlib.blake2b(opened.save.encode(), digest_size=7).digest())


def _open_unless_replaced(
    location: Location, weights_only: bool, group: dist.ProcessGroup | None
) -> Opened | None:
    before = _revision(location)
    try:
        return with_retries(lambda: _open(locate(location), weights_only, group), OSError)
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


def _open(location: Location, weights_only: bool, group: dist.ProcessGroup | None) -> Opened:
    if location.is_file():
        return _read_file(location, weights_only, group)
    if (importer := importer_for(location)) is not None:
        return Opened(importer.name, importer.read(location, weights_only))
    manifest = read_manifest(location)
    return Opened(manifest.rest.file, _read_ours(location, manifest, weights_only, group))


def _read_file(file: Location, weights_only: bool, group: dist.ProcessGroup | None) -> Opened:
    before = file.revision()
    if (manifest := read_index(file)) is not None:
        checkpoint = _read_ours(file.parent, manifest, weights_only, group)
    else:
        checkpoint = load_mapped(file, weights_only)
    # A zip ends with the checksums of its records, and torch.save adds a digest of them all.
    tail = file.read_bytes(max(file.size() - FINGERPRINT_BYTES, 0))
    if file.revision() != before:  # The path was opened twice, and may have led to two files.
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


def verify(folder: Location, manifest: Manifest) -> set[str]:
    """Read every byte of the checkpoint, and return the keys of the tensors that hold NaN.

    Raises a CheckpointError if a checksum is wrong.
    """
    files = SaveFiles(folder, manifest)
    files.read(manifest.rest)
    key_at: dict[Extent | Lookup, str] = {}
    with_nan = set()
    for position, (key, entry) in enumerate(manifest.tensors.items(), start=1):
        chunks = entry.chunks_near([0] * len(entry.shape), entry.shape)
        key_at |= {chunk.place: key for chunk in chunks}
        if len(key_at) >= CHUNKS_VERIFIED_TOGETHER or position == len(manifest.tensors):
            keys = dict(zip(files.extents_of(key_at), key_at.values(), strict=True))
            for extent, raw in files.read_all(keys):
                if has_nan(raw.view(manifest.tensors[keys[extent]].dtype)):
                    with_nan.add(keys[extent])
            key_at = {}
    return with_nan


def has_nan(values: Tensor) -> bool:
    """Whether a tensor of 16 bits or more holds NaN. Narrower ones are quantized."""
    is_wide_float = values.is_floating_point() and values.element_size() > 1
    return is_wide_float and values.numel() > 0 and bool(values.amax().isnan())


def _read_ours(
    folder: Location, manifest: Manifest, weights_only: bool, group: dist.ProcessGroup | None
) -> Any:
    """`folder` holds the manifest's files."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    files = SaveFiles(folder, manifest, rank, ranks)
    tensors = {key: StoredTensor.of_entry(files, entry) for key, entry in manifest.tensors.items()}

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
        lazy = (*STATE_KEYS, CURRENT_WEIGHTS)
        others = {key: value for key, value in checkpoint.items() if key not in lazy}
        checkpoint.update(with_all_loaded(others))
    return checkpoint
