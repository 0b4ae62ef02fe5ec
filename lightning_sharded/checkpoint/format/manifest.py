"""The one file that makes a folder a checkpoint. See docs/reference/checkpoint-format.md."""

import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_sharded.checkpoint.format.chunks import (
    Chunk,
    Extent,
    Lookup,
    covers_once,
    flat_position,
)
from lightning_sharded.checkpoint.format.grid import Grid, Run, cells_in, shape_of
from lightning_sharded.checkpoint.format.index import ROW_BYTES
from lightning_sharded.init.errors import CheckpointError

FORMAT = "lightning_sharded"
VERSION = 2
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 2**30
OWN_FILE = re.compile(r"[0-9a-f]{16}\.(rank\d+\.bin|rest\.pt|manifest)")
DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}


class OnGrid(NamedTuple):
    """How a tensor is stored whose chunks are the cells of a grid."""

    grid: Grid
    first_rank: int  # is added to a cell's rank, and so chooses among the copies of the tensor
    number: int  # the tensor's position among those with a grid, in the order of their keys


@dataclass(frozen=True)
class TensorEntry:
    """A whole tensor. Its chunks are either listed, or are the cells of a grid."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    listed: tuple[Chunk, ...] = ()
    on_grid: OnGrid | None = None

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks_near(self, low: Sequence[int], high: Sequence[int]) -> Iterator[Chunk]:
        """Yield all chunks that overlap the box from `low` up to `high`, and any listed ones."""
        if self.on_grid is None:
            yield from self.listed
            return
        grid, first_rank, number = self.on_grid
        for offsets, sizes, rank in cells_in(grid, low, high):
            length = math.prod(sizes) * self.dtype.itemsize
            lookup = Lookup(first_rank + rank, number, flat_position(offsets, self.shape), length)
            yield Chunk(offsets, sizes, lookup)


@dataclass(frozen=True)
class Manifest:
    """All that a load needs to know of a checkpoint's files."""

    rest: Extent  # the checkpoint dict, less the tensors below
    tensors: dict[str, TensorEntry]
    files: dict[str, int]  # sizes
    indexes: list[Extent | None]  # by rank; None for one that wrote no cell of a grid
    summary: dict[str, Any]  # for people and `inspect`; a load does not depend on it

    def to_bytes(self) -> bytes:
        """Return the content of the manifest's file, with its checksum."""
        grids: dict[Grid, int] = {}  # Most tensors share theirs with many others.
        tensors = {}
        for key, entry in self.tensors.items():
            fields: dict[str, Any] = {"dtype": str(entry.dtype).removeprefix("torch.")}
            fields["shape"] = entry.shape
            if entry.on_grid is None:
                fields["chunks"] = [[c.offsets, c.sizes, *c.place[:4]] for c in entry.listed]
            else:
                fields["grid"] = grids.setdefault(entry.on_grid.grid, len(grids))
                fields["first_rank"] = entry.on_grid.first_rank
            tensors[key] = fields
        body = {
            "summary": self.summary,
            "files": self.files,
            "rest": dict(zip(Extent._fields, self.rest[:4], strict=False)),
            "indexes": [index and index[:4] for index in self.indexes],
            "grids": list(grids),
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
            raise too_new(location, version, VERSION)
        if body.pop("crc32") != _checksum(body) or version not in range(1, VERSION + 1):
            raise ValueError("its checksum is wrong")
        if version == 1:  # It lists every chunk.
            body |= {"indexes": [], "grids": []}
        return _manifest(body)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else f"{type(error).__name__} {error}"
        raise CheckpointError(f"{location} is damaged: {reason}.") from None


def too_new(location: object, version: int, known: int) -> CheckpointError:
    """Return the error for a checkpoint of a later format version."""
    return CheckpointError(
        f"{location} has format version {version}, and this release reads up to version "
        f"{known}. Upgrade lightning_sharded."
    )


def _manifest(body: dict[str, Any]) -> Manifest:
    files = {name: checked_count(size) for name, size in body["files"].items()}
    if strays := [name for name in files if not OWN_FILE.fullmatch(name)]:
        raise ValueError(f"it names the file {strays[0]!r}")
    indexes = [None if index is None else _extent(files, *index) for index in body["indexes"]]
    if any(index.length % ROW_BYTES for index in indexes if index is not None):
        raise ValueError("an index ends in the middle of a row")
    grids = [tuple(tuple(map(_run, runs)) for runs in grid) for grid in body["grids"]]
    entries = body["tensors"]
    on_grids = {}
    for number, key in enumerate(sorted(key for key in entries if "grid" in entries[key])):
        grid = grids[checked_count(entries[key]["grid"])]
        on_grids[key] = OnGrid(grid, checked_count(entries[key]["first_rank"]), number)
    tensors = {key: _entry(key, entry, files, on_grids.get(key)) for key, entry in entries.items()}
    # A load allocates a tensor before it reads the indexes, which would show a wrong shape.
    if sum(entry.nbytes for entry in tensors.values()) > sum(files.values()):
        raise ValueError("its tensors are larger than its files")
    return Manifest(_extent(files, **body["rest"]), tensors, files, indexes, dict(body["summary"]))


def _checksum(body: dict[str, Any]) -> int:
    # Over the parsed content, so that line ends and spacing do not matter.
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def checked_count(value: object) -> int:
    """Return the value, or raise a ValueError if it is no size."""
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError(f"{value!r} is not a size")
    return value


def _run(numbers: list[int]) -> Run:
    run = Run(*map(checked_count, numbers))
    if not (run.intervals and run.size):
        raise ValueError("a grid has an empty run")
    return run


def _extent(files: dict[str, int], file: str, start: int, length: int, crc32: int) -> Extent:
    if checked_count(start) + checked_count(length) > files[file]:
        raise ValueError(f"a range lies beyond the end of {file}")
    return Extent(file, start, length, checked_count(crc32))


def dtype_and_shape(key: str, entry: dict[str, Any]) -> tuple[torch.dtype, tuple[int, ...]]:
    """Return those of a tensor's entry, or raise a ValueError if no tensor can have them."""
    dtype, shape = DTYPES[entry["dtype"]], tuple(map(checked_count, entry["shape"]))
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize >= 2**63:
        raise ValueError(f"no tensor can have the shape of {key}")
    return dtype, shape


def _entry(
    key: str, entry: dict[str, Any], files: dict[str, int], on_grid: OnGrid | None
) -> TensorEntry:
    dtype, shape = dtype_and_shape(key, entry)
    if on_grid is not None:
        if not shape or shape_of(on_grid.grid) != shape:
            raise ValueError(f"the grid of {key} does not fit")
        return TensorEntry(dtype, shape, on_grid=on_grid)
    chunks = tuple(
        Chunk(
            tuple(map(checked_count, offsets)),
            tuple(map(checked_count, sizes)),
            _extent(files, *extent),
        )
        for offsets, sizes, *extent in entry["chunks"]
    )
    for chunk in chunks:
        inside = all(o + n <= d for o, n, d in zip(chunk.offsets, chunk.sizes, shape, strict=True))
        if not inside or chunk.place.length != math.prod(chunk.sizes) * dtype.itemsize:
            raise ValueError(f"a chunk of {key} does not fit")
    if not covers_once(chunks, shape):
        raise ValueError(f"the chunks of {key} do not cover it once")
    return TensorEntry(dtype, shape, chunks)
