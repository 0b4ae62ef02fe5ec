"""Reading the files of one save, which another job may delete at any time."""

import contextlib
import os
import resource
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from lightning_sharded.checkpoint.format.chunks import Extent, Lookup
from lightning_sharded.checkpoint.format.index import Index
from lightning_sharded.checkpoint.format.manifest import MANIFEST, Manifest
from lightning_sharded.checkpoint.progress import Bar, with_progress
from lightning_sharded.checkpoint.storage.folders import peek_at_manifest
from lightning_sharded.checkpoint.storage.location import Location, is_gone
from lightning_sharded.checkpoint.storage.ranges import Range, fetch_in_parallel
from lightning_sharded.checkpoint.storage.retries import with_retries
from lightning_sharded.init.errors import CheckpointError

# If each rank of a large job opened every file, the file system would get ranks x ranks requests.
MOST_OPEN_ON_A_RANK = 128


class CheckpointReplacedError(CheckpointError):
    """Another job saved over a checkpoint, or removed it, while it was being read."""


def replaced(location: Location) -> CheckpointReplacedError:
    """Return the error for a checkpoint that changed while it was being read."""
    return CheckpointReplacedError(
        f"{location} was replaced or removed while it was being read. Try again, or load a "
        "checkpoint that no running job saves to."
    )


class SaveFiles:
    """Keeps local files open while it lives, since an open file can be read after its deletion.

    Args:
        rank: Of this process among the `ranks` that open the save together. Between them, they
            check the size of every file.
    """

    def __init__(self, folder: Location, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
        self._folder, self._is_first_rank = folder, rank == 0
        self._index_extents = dict(enumerate(manifest.indexes))
        self._indexes: dict[int, Index] = {}
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        names = list(manifest.files)
        spare = _spare_descriptors() if folder.is_local else 0
        for name in _likely_needed(names, rank, ranks)[:spare]:
            with contextlib.suppress(OSError):  # What follows, or a read, reports the cause.
                self._descriptors[name] = os.open((folder / name).path, os.O_RDONLY)
        own = names[rank::ranks]
        if not folder.is_local and len(own) > 2:
            folder.names()  # One listing then gives all the sizes.
        for name in dict.fromkeys([*own, *self._descriptors]):
            if (found := self._size(name)) != (size := manifest.files[name]):
                raise CheckpointError(f"{folder / name} has {found} bytes, and should have {size}.")

    def _size(self, name: str) -> int:
        try:
            if name in self._descriptors:
                return os.fstat(self._descriptors[name]).st_size
            return (self._folder / name).size()
        except OSError as error:
            raise self._explain(error, name) from None

    def extents_of(self, places: Collection[Extent | Lookup]) -> list[Extent]:
        """Return the extent of each chunk. It reads the indexes that it lacks, and no others."""
        ranks = {place.rank for place in places if isinstance(place, Lookup)}
        unread = {rank: self._index_extent(rank) for rank in ranks if rank not in self._indexes}
        data = {extent: raw.numpy().tobytes() for extent, raw in self.read_all(unread.values())}
        self._indexes |= {rank: Index(data[extent], extent) for rank, extent in unread.items()}
        return [self._find(place) if isinstance(place, Lookup) else place for place in places]

    def _index_extent(self, rank: int) -> Extent:
        if (extent := self._index_extents.get(rank)) is None:
            raise CheckpointError(
                f"{self._folder / MANIFEST} is damaged: it lacks the index of rank {rank}."
            )
        return extent

    def _find(self, lookup: Lookup) -> Extent:
        if (extent := self._indexes[lookup.rank].find(lookup)) is None:
            raise CheckpointError(
                f"{self._folder / self._index_extent(lookup.rank).file} lacks a chunk that "
                f"{MANIFEST} expects in it. One of the two is damaged."
            )
        return extent

    def read(self, extent: Extent) -> Tensor:
        """Return the bytes of an extent, or raise a CheckpointError if their checksum is wrong."""
        raw = _new_bytes(extent.length)
        self._read_checked(raw, extent)
        return raw

    def read_all(
        self, extents: Iterable[Extent], buffers: Mapping[Extent, Tensor] = {}
    ) -> Iterator[tuple[Extent, Tensor]]:
        """Yield each extent with what `read` would return, in any order and in few requests.

        The bytes go to the extent's own buffer if it has one. Otherwise they last only until the
        next extent, since fresh memory costs more than the read.
        """
        wanted = list(extents)
        bar = Bar("Loading", sum(each.length for each in wanted)) if self._is_first_rank else None
        return with_progress(self._read_each(wanted, buffers), bar, lambda each: each[0].length)

    def _read_each(
        self, extents: list[Extent], buffers: Mapping[Extent, Tensor]
    ) -> Iterator[tuple[Extent, Tensor]]:
        scratch = _new_bytes(0)

        def buffer_for(extent: Extent) -> Tensor:
            nonlocal scratch
            if extent in buffers:
                return buffers[extent]
            if len(scratch) < extent.length:
                scratch = _new_bytes(extent.length)
            return scratch[: extent.length]

        if self._folder.is_local:
            for extent in sorted(extents):
                raw = buffer_for(extent)
                self._read_checked(raw, extent)
                yield extent, raw
            return
        for extent, data in fetch_in_parallel(extents, self._fetch):
            self._verify(data, extent)
            raw = buffer_for(extent)
            raw.numpy().data[:] = data
            yield extent, raw

    def _read_checked(self, raw: Tensor, extent: Extent) -> None:
        buffer = raw.numpy().data
        try:
            length = with_retries(partial(self._read_into, buffer, extent))
        except OSError as error:
            raise self._explain(error, extent.file) from None
        self._verify(buffer[:length], extent)

    def _fetch(self, wanted: Range) -> bytes:
        file = self._folder / wanted.file
        try:
            fetch = partial(file.fs.cat_file, file.path, start=wanted.start, end=wanted.end)
            return bytes(with_retries(fetch))
        except OSError as error:
            raise self._explain(error, wanted.file) from None

    def _verify(self, data: memoryview, extent: Extent) -> None:
        if len(data) != extent.length or zlib.crc32(data, extent.seed) != extent.crc32:
            raise CheckpointError(
                f"{self._folder / extent.file} is damaged, or belongs to another save: the "
                f"checksum of the {extent.length} bytes from {extent.start} is wrong."
            )

    def _read_into(self, buffer: memoryview, extent: Extent) -> int:
        if extent.file not in self._descriptors:
            with (self._folder / extent.file).open("rb") as file:
                file.seek(extent.start)
                return int(file.readinto(buffer))  # type: ignore[attr-defined]
        descriptor, length = self._descriptors[extent.file], 0
        while length < len(buffer):  # One call reads less than 2 GiB.
            count = os.preadv(descriptor, [buffer[length : length + 2**30]], extent.start + length)
            if count == 0:
                break
            length += count
        return length

    def _explain(self, error: OSError, name: str) -> Exception:
        """A file that is gone is damage only if the manifest still names it."""
        if not is_gone(error):
            return error
        with contextlib.suppress(OSError):
            if name in peek_at_manifest(self._folder).get("files", ()):
                return CheckpointError(f"{self._folder / name} is missing.")
        return replaced(self._folder)


def _new_bytes(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def _likely_needed(names: list[str], rank: int, ranks: int) -> list[str]:
    """The files that a rank keeps open. It does not know yet how the model will be sharded."""
    if ranks == 1 or len(names) <= MOST_OPEN_ON_A_RANK:
        return names
    # The first files have what is not sharded, and a rank's rows lie at its own place in the job.
    half = MOST_OPEN_ON_A_RANK // 2
    start = max(len(names) * rank // ranks - half // 2, half)
    return names[:half] + names[start : start + half]


def _spare_descriptors() -> int:
    """Half of those that the process may still open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError:
        return 0
    return 2**20 if limit == resource.RLIM_INFINITY else max(limit - used, 0) // 2


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
