"""Tensors that lie in a file, and can be read in parts with no mapping kept."""

import math
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_MAPPINGS = Path("/proc/self/maps")
COMPARED_BYTES = 256


class OpenFile:
    """It stays readable after it is deleted, and is closed when no tensor needs it."""

    def __init__(self, path: str) -> None:
        self.file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        status = os.fstat(self.file.fileno())
        # Ranks that agree on this have the same file.
        self.identity = path, status.st_size, status.st_mtime_ns

    def starts_with(self, tensor: Tensor, position: int) -> bool:
        """Whether the file has the first bytes of this contiguous tensor at the position."""
        first = tensor.view(-1).view(torch.uint8)[:COMPARED_BYTES].numpy().tobytes()
        return os.pread(self.file.fileno(), len(first), position) == first


@dataclass(frozen=True)
class FileTensor:
    """Calling it reads the values, as `cast_to`."""

    source: OpenFile
    offset: int
    shape: torch.Size
    stored_as: torch.dtype
    cast_to: torch.dtype

    def __call__(self) -> Tensor:
        """Read the whole tensor."""
        return self.read(0, math.prod(self.shape)).view(self.shape)

    def read(self, start: int, length: int) -> Tensor:
        """Read a range of the flattened tensor."""
        if length == 0:
            return torch.empty(0, dtype=self.cast_to, device="cpu")
        size = self.stored_as.itemsize
        mapped = np.memmap(
            self.source.file, np.uint8, "c", self.offset + start * size, length * size
        )
        return torch.from_numpy(mapped).view(self.stored_as).to(self.cast_to, copy=True)

    @property
    def identity(self) -> str:
        """What is equal on two ranks only if they would read the same values."""
        return repr((self.source.identity, self.offset, self.stored_as, self.cast_to))


class MappedFiles:
    """Finds where tensors lie that are views of mapped files. Only Linux tells."""

    def __init__(self) -> None:
        self._files: dict[str, OpenFile] = {}

    def locate(self, tensor: Tensor, cast_to: torch.dtype) -> FileTensor | None:
        """Return the place of a contiguous tensor that nothing has written to, or None."""
        if not (_MAPPINGS.exists() and tensor.numel() and tensor.is_contiguous()):
            return None
        address = tensor.data_ptr()
        for line in os.fsdecode(_MAPPINGS.read_bytes()).split("\n")[:-1]:
            span, _, offset, _, _, *path = line.split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end and path and os.path.isfile(path[0]):
                position = int(offset, 16) + address - start
                source = self._open(path[0])
                if source.starts_with(tensor, position):
                    return FileTensor(source, position, tensor.shape, tensor.dtype, cast_to)
        return None

    def _open(self, path: str) -> OpenFile:
        opened = OpenFile(path)
        known = self._files.get(path)
        if known is None or known.identity != opened.identity:
            self._files[path] = opened
        return self._files[path]
