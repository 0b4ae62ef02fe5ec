"""What a path holds, and so whether a save may replace it."""

import contextlib
import json
import os
import re
import time
from typing import Any

from lightning_sharded.checkpoint.file.index import read_index
from lightning_sharded.checkpoint.format.manifest import (
    FORMAT,
    LARGEST_MANIFEST,
    MANIFEST,
    OWN_FILE,
)
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError

# What Lightning's ModelParallelStrategy and FSDPStrategy, and DeepSpeed, leave in their folders.
FOREIGN_MARKS = ({"meta.pt", ".metadata"}, {"latest", "zero_to_fp32.py"})


def is_ours(folder: Location, names: set[str]) -> bool:
    """Whether a folder that lists `names` is one of our checkpoints, whole or not, or is empty."""
    if MANIFEST not in names:
        return all(map(OWN_FILE.fullmatch, names))
    if any(map(OWN_FILE.fullmatch, names)):
        return True
    try:
        return peek_at_manifest(folder).get("format") == FORMAT
    except (FileNotFoundError, NotADirectoryError):  # Another job has just removed it.
        return True


def peek_at_manifest(folder: Location) -> dict[str, Any]:
    """Return the manifest's JSON object unchecked, or an empty dict if it is none."""
    file = folder / MANIFEST
    file.fs.invalidate_cache(file.path)  # A cached listing may be older than the manifest.
    if file.size() > LARGEST_MANIFEST:
        return {}
    try:
        body = json.loads(file.read_bytes())
    except (ValueError, RecursionError, IsADirectoryError):
        return {}
    return body if isinstance(body, dict) else {}


def committed_at(checkpoint: Location) -> float | None:
    """Return when a checkpoint was committed, or None if its save never was."""
    if checkpoint.is_file():
        with contextlib.suppress(CheckpointError):  # A load says what is wrong with it.
            if (manifest := read_index(checkpoint)) is not None:
                return _saved_at(manifest.summary, checkpoint)
        return checkpoint.modified()
    if (checkpoint / MANIFEST).is_file():
        return _saved_at(peek_at_manifest(checkpoint).get("summary"), checkpoint / MANIFEST)
    # An unfinished local save has another name. So this is another strategy's folder, or damage.
    return checkpoint.modified() if checkpoint.is_local and checkpoint.is_dir() else None


def _saved_at(summary: object, file: Location) -> float:
    """A copy of a checkpoint has new file times, so those come second."""
    noted = summary.get("saved_at") if isinstance(summary, dict) else None
    return noted if isinstance(noted, float) else file.modified()


def require_replaceable(target: Location) -> None:
    """Raise a CheckpointError if `target` is a folder with anything but a checkpoint."""
    names = set() if target.is_link else set(target.names())
    if not is_ours(target, names) and not any(marks <= names for marks in FOREIGN_MARKS):
        raise CheckpointError(
            f"{target} is a folder that is not a checkpoint, so it is left as it is. Give the "
            "checkpoint a name of its own, such as last.ckpt inside that folder."
        )


def new_backup_of(target: Location) -> Location:
    """Where a checkpoint of another kind waits while a new one takes its name.

    No rename swaps a file for a folder. This name is one that `ckpt_path="last"` finds too.
    """
    stem, suffix = os.path.splitext(target.name)
    return target.parent / f"{stem}.replaced-{time.time_ns()}{suffix}"


def backups_of(target: Location) -> list[Location]:
    """Return the target's backups, oldest first. Those of release 0.3.0 have no time."""
    if not target.is_local:
        return []
    stem, suffix = map(re.escape, os.path.splitext(target.name))
    times = {}
    for name in target.parent.names():
        if match := re.fullmatch(rf"{stem}\.replaced(?:-(\d{{19}}))?{suffix}", name):
            times[name] = int(match[1] or 0)
    return [target.parent / name for name in sorted(times, key=times.__getitem__)]
