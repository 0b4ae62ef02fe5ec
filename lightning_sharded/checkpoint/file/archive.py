"""Writing a zip in pieces, which `zipfile` does only from start to end."""

import struct
import zipfile
from collections.abc import Iterable
from typing import IO, NamedTuple

ROOT = "archive/"  # torch wants all records in one folder.
ALIGNMENT = 64  # of a record's content, as torch has it, since a load may map the file
_PADDING_FIELD = struct.Struct("<2sH")


class Member(NamedTuple):
    """One record of the zip."""

    name: str
    position: int  # of its header
    size: int
    crc32: int = 0

    def _info(self) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(ROOT + self.name)
        info.header_offset, info.CRC, info.external_attr = self.position, self.crc32, 0o644 << 16
        info.file_size = info.compress_size = self.size
        return info

    def header(self) -> bytes:
        """Return the bytes that come before the content. The checksum does not change how many."""
        info = self._info()
        padding = -(self.position + len(info.FileHeader()) + _PADDING_FIELD.size) % ALIGNMENT
        info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
        return info.FileHeader()

    @property
    def start(self) -> int:
        """The position of its content."""
        return self.position + len(self.header())


def write_directory(file: IO[bytes], members: Iterable[Member]) -> None:
    """End the zip at the file's position."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.filelist += [member._info() for member in members]
