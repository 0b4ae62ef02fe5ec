"""The one file that makes a folder a checkpoint. See docs/checkpoint-format.md."""

import json
import math
import re
import zlib
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch

from lightning_sharded.init.errors import CheckpointError

FORMAT = "lightning_sharded"
VERSION = 1
MANIFEST = "manifest.json"
MOST_CUT_DIMENSIONS = 6
LARGEST_MANIFEST = 2**30
OWN_FILE = re.compile(r"[0-9a-f]{16}\.(rank\d+\.bin|rest\.pt|manifest)")
DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}


@dataclass(frozen=True)
class Extent:
    """A range of bytes in one of the checkpoint's files."""

    file: str
    start: int
    length: int
    crc32: int


@dataclass(frozen=True)
class Chunk:
    """A box of a whole tensor, and where its bytes are."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    extent: Extent


@dataclass(frozen=True)
class TensorEntry:
    """A whole tensor, as the chunks that cover it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Manifest:
    """All that a load needs to know of a checkpoint's files."""

    rest: Extent  # the checkpoint dict, less the tensors below
    tensors: dict[str, TensorEntry]
    files: dict[str, int]  # sizes
    summary: dict[str, Any]  # for people and `inspect`; a load does not depend on it

    def to_bytes(self) -> bytes:
        """Return the content of the manifest's file, with its checksum."""
        tensors = {
            key: {
                "dtype": str(entry.dtype).removeprefix("torch."),
                "shape": entry.shape,
                "chunks": [[c.offsets, c.sizes, *vars(c.extent).values()] for c in entry.chunks],
            }
            for key, entry in self.tensors.items()
        }
        body = {
            "summary": self.summary,
            "files": self.files,
            "rest": asdict(self.rest),
            "tensors": tensors,
        }
        head = {"format": FORMAT, "version": VERSION, "crc32": _checksum(body)}
        return json.dumps(head | body).encode()


def parse_manifest(data: bytes, location: str) -> Manifest:
    """Check and parse the content of a manifest's file. `location` is for messages.

    Raises a CheckpointError if it is damaged, or is of a later format version.
    """
    try:
        body = json.loads(data)
        if body.pop("format") != FORMAT:
            raise ValueError("it is some other program's")
        if (version := body.pop("version")) > VERSION:
            raise CheckpointError(
                f"{location} has format version {version}, and this release reads up to version "
                f"{VERSION}. Upgrade lightning_sharded."
            )
        if body.pop("crc32") != _checksum(body) or version != VERSION:
            raise ValueError("its checksum is wrong")
        files = {name: _count(size) for name, size in body["files"].items()}
        if strays := [name for name in files if not OWN_FILE.fullmatch(name)]:
            raise ValueError(f"it names the file {strays[0]!r}")
        tensors = {key: _entry(key, entry, files) for key, entry in body["tensors"].items()}
        return Manifest(_extent(files, **body["rest"]), tensors, files, dict(body["summary"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else f"{type(error).__name__} {error}"
        raise CheckpointError(f"{location} is damaged: {reason}.") from None


def _checksum(body: dict[str, Any]) -> int:
    # Over the parsed content, so that line ends and spacing do not matter.
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError(f"{value!r} is not a size")
    return value


def _extent(files: dict[str, int], file: str, start: int, length: int, crc32: int) -> Extent:
    if _count(start) + _count(length) > files[file]:
        raise ValueError(f"a range lies beyond the end of {file}")
    return Extent(file, start, length, _count(crc32))


def _entry(key: str, entry: dict[str, Any], files: dict[str, int]) -> TensorEntry:
    dtype, shape = DTYPES[entry["dtype"]], tuple(map(_count, entry["shape"]))
    chunks = tuple(
        Chunk(tuple(map(_count, offsets)), tuple(map(_count, sizes)), _extent(files, *extent))
        for offsets, sizes, *extent in entry["chunks"]
    )
    for chunk in chunks:
        inside = all(o + n <= d for o, n, d in zip(chunk.offsets, chunk.sizes, shape, strict=True))
        if not inside or chunk.extent.length != math.prod(chunk.sizes) * dtype.itemsize:
            raise ValueError(f"a chunk of {key} does not fit")
    if not covers_once(chunks, shape):
        raise ValueError(f"the chunks of {key} do not cover it once")
    return TensorEntry(dtype, shape, chunks)


def covers_once(chunks: tuple[Chunk, ...], shape: tuple[int, ...]) -> bool:
    """Whether the chunks cover a tensor of this shape, with no overlap.

    Boxes tile a box if their corners, with alternating signs, cancel but for its own.
    """
    cut = [dim for dim, size in enumerate(shape) if any(c.sizes[dim] != size for c in chunks)]
    if len(cut) > MOST_CUT_DIMENSIONS or 0 in shape or not chunks:
        return 0 in shape
    signs = [math.prod(each) for each in product((1, -1), repeat=len(cut))]
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, chunk.offsets, chunk.sizes) for chunk in chunks] + [(-1, (0,) * len(shape), shape)]
    for weight, offsets, sizes in boxes:
        ends = [(offsets[dim], offsets[dim] + sizes[dim]) for dim in cut]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())
