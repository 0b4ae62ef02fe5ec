"""Which process a save belongs to, and whether it may still be at work."""

import contextlib
import hashlib
import os
import re
import socket
import time
from pathlib import Path

from lightning_sharded.checkpoint.storage.location import Location

OWNER = re.compile(r"(?P<host>[0-9a-f]{16})-(?P<pid>\d{1,9})")
LONGEST_SAVE_SECONDS = 24 * 60 * 60


def this_process() -> str:
    """Return a name for this process that no process on any other host has."""
    return f"{_this_host()}-{os.getpid()}"


def is_abandoned(marker: Location, owner: str) -> bool:
    """Whether the save that `owner` marked has surely stopped. In doubt, it has not."""
    match = OWNER.fullmatch(owner)
    if match and match["host"] == _this_host() and not _is_running(int(match["pid"])):
        return True
    try:
        return time.time() - marker.modified() > LONGEST_SAVE_SECONDS
    except NotImplementedError:  # Some fsspec file systems keep no times.
        return False


def _this_host() -> str:
    """Hosts and containers may share a name, and a pid holds only in one boot and namespace."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # It is another user's.
        pass
    return True
