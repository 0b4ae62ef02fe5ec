"""A path on any fsspec file system."""

import os
import posixpath
import shutil
from dataclasses import dataclass
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: dict[str, Any] | None = None) -> "Location":
        fs, stripped = url_to_fs(os.fspath(path), **(options or {}))
        fs.invalidate_cache()  # Other ranks write here too.
        return cls(fs, stripped.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def exists(self) -> bool:
        return self.is_link or bool(self.fs.exists(self.path))

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.path))

    def is_dir(self) -> bool:
        return bool(self.fs.isdir(self.path))

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else int(self.fs.size(self.path))

    def names(self) -> list[str]:
        if self.is_local:
            return os.listdir(self.path) if self.is_dir() else []
        self.fs.invalidate_cache(self.path)
        paths = self.fs.ls(self.path, detail=False) if self.is_dir() else []
        return [posixpath.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != self.path]

    def open(self, mode: str) -> IO[bytes]:
        # Reads are of exact ranges, so reading ahead would only fetch other ranks' bytes.
        options = {} if self.is_local or "w" in mode else {"cache_type": "none"}
        file: IO[bytes] = self.fs.open(self.path, mode, **options)
        return file

    def delete(self) -> None:
        """Not `fs.rm`, which reads `[` and `*` in a name as a pattern."""
        if not self.is_local:
            for path in self.fs.find(self.path):
                self.fs.rm_file(path)
        elif self.is_dir() and not self.is_link:
            shutil.rmtree(self.path)
        else:
            os.remove(self.path)

    def flush_to_disk(self) -> None:
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
