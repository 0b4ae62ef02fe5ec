"""A path on any fsspec file system."""

import contextlib
import errno
import os
import posixpath
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_sharded.checkpoint.storage.retries import PAUSES
from lightning_sharded.checkpoint.tree import with_builtin_containers

# What fsspec's file systems report about a file that changes when it is replaced.
REVISION_KEYS = ("size", "ino", "mtime", "ETag", "etag", "generation", "LastModified")
_COLONS = "\0"  # which no path holds


def is_gone(error: OSError) -> bool:
    """Whether the error says that nothing has the name, and not that storage has failed."""
    codes = errno.ENOTDIR, errno.ESTALE, errno.ELOOP
    return isinstance(error, FileNotFoundError) or error.errno in codes


@dataclass(frozen=True)
class Location:
    """A path and its file system. Its methods read past fsspec's cache of listings."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: dict[str, Any] | None = None) -> "Location":
        """Return the location of a path or a URL. `options` are fsspec's storage options."""
        url = os.fspath(path)
        # fsspec splits at each "::". Only one that a URL follows joins two file systems.
        chain, separator, last = url.rpartition("://")
        url = chain + separator + last.replace("::", _COLONS)
        fs, stripped = url_to_fs(url, **with_builtin_containers(options or {}))
        fs.invalidate_cache()  # Other ranks write here too.
        return cls(fs, stripped.replace(_COLONS, "::").rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        """Whether it is on a mounted file system, and not on an object store."""
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        """The folder that holds it."""
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_link(self) -> bool:
        """Whether it is a symbolic link."""
        return self.is_local and os.path.islink(self.path)

    @property
    def is_real_folder(self) -> bool:
        """Whether it is a folder, and not a link to one."""
        return self.is_dir() and not self.is_link

    @property
    def _uncached(self) -> AbstractFileSystem:
        """Other ranks and other jobs write here too."""
        self.fs.invalidate_cache(self.path)
        return self.fs

    def exists(self) -> bool:
        """Whether anything has this name, even a dangling link."""
        return self.is_link or self.leads_somewhere()

    def leads_somewhere(self) -> bool:
        """As `exists`, but false for a dangling link."""
        return self._kind() is not None

    def _kind(self) -> str | None:
        """NFS reports a stale handle both for a name that is gone and for one that is new."""
        for pause in PAUSES:
            try:
                return self._kind_now()
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            self.refresh()
            time.sleep(pause)
        return self._kind_now()

    def _kind_now(self) -> str | None:
        """fsspec's `exists`, `isfile` and `isdir` would take any error for "no"."""
        try:
            if self.is_local:
                return "directory" if stat.S_ISDIR(os.stat(self.path or "/").st_mode) else "file"
            return str(self._uncached.info(self.path)["type"])
        except OSError as error:
            if is_gone(error) and error.errno != errno.ESTALE:
                return None
            raise

    def is_file(self) -> bool:
        """Whether it is a file, or a link to one."""
        return self._kind() == "file"

    def is_dir(self) -> bool:
        """Whether it is a folder, or a link to one."""
        return self._kind() == "directory"

    def refresh(self) -> None:
        """Have an NFS client forget that a name on this path was missing.

        It keeps that for up to a minute, but asks the server about each folder that is opened.
        """
        for folder in reversed(
            [Path(self.path), *Path(self.path).parents] if self.is_local else []
        ):
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))

    def size(self) -> int:
        """Return the file's size in bytes."""
        return os.path.getsize(self.path) if self.is_local else int(self.fs.size(self.path))

    def modified(self) -> float:
        """Return the time of the last change, in seconds since the epoch."""
        return float(self._uncached.modified(self.path).timestamp())

    def revision(self) -> list[Any]:
        """Return a value that changes when the file is replaced. It may differ by host."""
        info = self._uncached.info(self.path)
        return [info.get(key) for key in REVISION_KEYS]

    def names(self) -> list[str]:
        """Return the names in this folder, or none if it is no folder."""
        try:
            if self.is_local:
                return os.listdir(self.path)
            paths = self._uncached.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != self.path]

    def read_bytes(self, start: int | None = None) -> bytes:
        """Return the file's content from `start` on."""
        return bytes(self._uncached.cat_file(self.path, start=start))

    def open(self, mode: str) -> IO[bytes]:
        """Open the file in a binary mode."""
        # Reads are of exact ranges, so reading ahead would only fetch other ranks' bytes.
        options = {} if self.is_local or "r" not in mode else {"cache_type": "none"}
        file: IO[bytes] = self.fs.open(self.path, mode, **options)
        return file

    def delete_file(self) -> None:
        """Delete the file, unless it is gone already."""
        with contextlib.suppress(FileNotFoundError):  # Another job may have been first.
            if self.is_local:
                os.remove(self.path)
            else:
                self.fs.rm_file(self.path)

    def delete_objects(self) -> None:
        """Delete all under this path. `fs.rm` would read `[` and `*` in a name as a pattern."""
        for path in self.fs.find(self.path):
            Location(self.fs, path).delete_file()

    def flush_to_disk(self) -> None:
        """Make a local file's content, or a folder's names, survive a power cut."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
