"""A rank's peak memory, above what it held before it built the model."""

import ctypes
import re
from pathlib import Path

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def status_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class PeakMemory:
    """This makes malloc return freed tensors at once, which is slow: time no such run."""

    def __init__(self, accelerator: str) -> None:
        self._cuda = accelerator == "cuda"
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_THRESHOLD, 16384)
        libc.mallopt(M_TRIM_THRESHOLD, 16384)
        self._trim = lambda: libc.malloc_trim(0)
        self._trim()
        self._start = status_bytes("RssAnon")

    def reset(self) -> None:
        if self._cuda:
            torch.cuda.reset_peak_memory_stats()
        self._trim()
        Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int:
        if self._cuda:
            return torch.cuda.max_memory_allocated()
        return status_bytes("VmHWM") - status_bytes("RssFile") - self._start
