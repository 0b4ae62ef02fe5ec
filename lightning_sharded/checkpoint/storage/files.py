"""Reading the files of one save, which another job may delete at any time."""

import contextlib
import errno
import os
import resource
import weakref
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lightning_sharded.checkpoint.manifest import Extent, Manifest
from lightning_sharded.checkpoint.storage.folders import peek_at_manifest
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.ranges import Range, fetch_in_parallel
from lightning_sharded.init.errors import CheckpointError

GONE = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE}


class CheckpointReplacedError(CheckpointError):
    """Another job saved over a checkpoint, or removed it, while it was being read."""


def replaced(location: Location) -> CheckpointReplacedError:
    """Return the error for a checkpoint that changed while it was being read."""
    return CheckpointReplacedError(
        f"{location} was replaced or removed while it was being read. Try again, or load a "
        "checkpoint that no running job saves to."
    )


class SaveFiles:
    """Keeps local files open while it lives, since an open file can be read after its deletion."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self._folder = folder
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        spare = _spare_descriptors() if folder.is_local else 0
        for name in list(manifest.files)[:spare]:
            with contextlib.suppress(OSError):  # What follows, or a read, reports the cause.
                self._descriptors[name] = os.open((folder / name).path, os.O_RDONLY)
        folder.names()  # On an object store, one listing then gives all the sizes.
        for name, size in manifest.files.items():
            if (found := self._size(name)) != size:
                raise CheckpointError(f"{folder / name} has {found} bytes, and should have {size}.")

    def _size(self, name: str) -> int:
        try:
            if name in self._descriptors:
                return os.fstat(self._descriptors[name]).st_size
            return (self._folder / name).size()
        except OSError as error:
            raise self._explain(error, name) from None

    def read(self, extent: Extent) -> Tensor:
        """Return the bytes of an extent, or raise a CheckpointError if their checksum is wrong."""
        raw = torch.empty(extent.length, dtype=torch.uint8, device="cpu")
        try:
            length = self._read_into(raw.numpy().data, extent)
        except OSError as error:
            raise self._explain(error, extent.file) from None
        self._verify(raw.numpy().data[:length], extent)
        return raw

    def read_all(self, extents: Iterable[Extent]) -> Iterator[tuple[Extent, Tensor]]:
        """Yield each extent with what `read` would return, in any order and in few requests."""
        if self._folder.is_local:
            yield from ((extent, self.read(extent)) for extent in extents)
            return
        for extent, data in fetch_in_parallel(extents, self._fetch):
            self._verify(data, extent)
            raw = torch.empty(extent.length, dtype=torch.uint8, device="cpu")
            raw.numpy().data[:] = data
            yield extent, raw

    def _fetch(self, wanted: Range) -> bytes:
        file = self._folder / wanted.file
        try:
            return bytes(file.fs.cat_file(file.path, start=wanted.start, end=wanted.end))
        except OSError as error:
            raise self._explain(error, wanted.file) from None

    def _verify(self, data: memoryview, extent: Extent) -> None:
        if len(data) != extent.length or zlib.crc32(data) != extent.crc32:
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
        if not isinstance(error, FileNotFoundError) and error.errno not in GONE:
            return error
        with contextlib.suppress(OSError):
            if name in peek_at_manifest(self._folder).get("files", ()):
                return CheckpointError(f"{self._folder / name} is missing.")
        return replaced(self._folder)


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
