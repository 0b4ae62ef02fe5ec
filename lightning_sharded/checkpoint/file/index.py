"""Our own records in a file, by which a rank reads and checks only the rows that it needs."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from lightning_sharded.checkpoint.file.archive import ROOT, Member
from lightning_sharded.checkpoint.format.chunks import Chunk, Extent
from lightning_sharded.checkpoint.format.manifest import (
    FORMAT,
    Manifest,
    TensorEntry,
    checked_count,
    dtype_and_shape,
    too_new,
)
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError

VERSION = 3  # The earlier ones are those of the folder.
INDEX, CHECKSUMS, REST = (f"sharded2d/{name}" for name in ("index.json", "checksums", "rest.pt"))
BLOCK_BYTES = 2**20
CHECKSUM = np.dtype("<u4")
# What `zipfile` and `json` raise for a flipped bit or a wrong type.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError)
_DAMAGE += (TypeError, AttributeError)  # type: ignore[assignment]


def block_bytes(dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Return how many of a tensor's bytes share a checksum: whole rows, and at least one."""
    row = max(math.prod(shape[1:]), 1) * dtype.itemsize
    return max(BLOCK_BYTES // row, 1) * row


@dataclass(frozen=True)
class BlockedEntry(TensorEntry):
    """A tensor that lies in one piece. Its chunks are its blocks."""

    file: str = ""
    start: int = 0
    checksums: Any = field(default=(), compare=False)  # each of all bytes up to a block's end

    @override
    def chunks_near(self, low: Sequence[int], high: Sequence[int]) -> Iterator[Chunk]:
        if not (nbytes := self.nbytes):
            return
        block, dimensions = block_bytes(self.dtype, self.shape), len(self.shape)
        row = nbytes // self.shape[0] if dimensions else nbytes
        first, end = (low[0] * row, high[0] * row) if dimensions else (0, nbytes)
        for number in range(first // block, math.ceil(end / block)):
            at = number * block
            length, seed = min(block, nbytes - at), int(self.checksums[number - 1]) if number else 0
            extent = Extent(self.file, self.start + at, length, int(self.checksums[number]), seed)
            offsets, sizes = (at // row, *[0] * (dimensions - 1)), (length // row, *self.shape[1:])
            yield Chunk(offsets[:dimensions], sizes[:dimensions], extent)


def index_records(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int], Member, Sequence[int]]],
    rest: Member,
    summary: Mapping[str, Any],
) -> dict[str, bytes]:
    """Return the index and the checksums, for tensors with their record and its blocks' sums."""
    entries = {
        key: {"dtype": str(dtype).removeprefix("torch."), "shape": shape, "start": member.start}
        for key, (dtype, shape, member, _) in tensors.items()
    }
    index = {"format": FORMAT, "version": VERSION, "summary": summary, "rest": rest.start}
    checksums = np.array([each for *_, own in tensors.values() for each in own], CHECKSUM)
    return {
        INDEX: json.dumps(index | {"tensors": entries}).encode(),
        CHECKSUMS: checksums.tobytes(),
    }


def read_index(file: Location) -> Manifest | None:
    """Return what a folder's manifest would say of one of our files, or None for any other file.

    Raises a CheckpointError if it is damaged, or is of a later format version.
    """
    with file.open("rb") as opened:
        try:
            archive = zipfile.ZipFile(opened)
        except _DAMAGE:  # torch's reader says what it is.
            return None
        if ROOT + INDEX not in archive.namelist():
            return None
        try:
            return _manifest(archive, file)
        except CheckpointError:
            raise
        except _DAMAGE as error:
            raise CheckpointError(f"{file} is damaged: {str(error).rstrip('.')}.") from None


def _manifest(archive: zipfile.ZipFile, file: Location) -> Manifest:
    size = file.size()
    if any(
        i.compress_type or not 0 <= i.header_offset <= size - i.file_size for i in archive.filelist
    ):
        raise ValueError("a record is compressed, or lies outside the file")
    index = json.loads(archive.read(ROOT + INDEX))
    if index["version"] > VERSION:
        raise too_new(file, index["version"], VERSION)
    archive.read(ROOT + "data.pkl")  # We do not use it, but damage there should not go unseen.
    checksums = np.frombuffer(archive.read(ROOT + CHECKSUMS), CHECKSUM)
    tensors: dict[str, TensorEntry] = {}
    for key, entry in index["tensors"].items():
        dtype, shape = dtype_and_shape(key, entry)
        nbytes, start = math.prod(shape) * dtype.itemsize, checked_count(entry["start"])
        blocks = math.ceil(nbytes / block_bytes(dtype, shape))
        if start + nbytes > size or blocks > len(checksums):
            raise ValueError(f"a chunk of {key} does not fit")
        own, checksums = checksums[:blocks], checksums[blocks:]
        tensors[key] = BlockedEntry(dtype, shape, file=file.name, start=start, checksums=own)
    rest = archive.getinfo(ROOT + REST)
    extent = Extent(file.name, checked_count(index["rest"]), rest.file_size, rest.CRC)
    return Manifest(extent, tensors, {file.name: size}, [], dict(index["summary"]))
