"""Deleting checkpoints and leftovers, but never what another job's save still needs.

A save makes a marker before its first file, and keeps it until it can no longer commit. Locally the
marker is the save's hidden folder. On an object store it is `<save>.manifest` under the path.

A cleanup lists the files, THEN looks for markers, THEN reads the manifest. A listed file whose save
has no marker by then is committed already or never will be, so the manifest decides. This needs no
lock: object stores have none, and flock may not reach other hosts.
"""

import contextlib
import os
import secrets
import shutil
from typing import Any

from lightning_sharded.checkpoint.format.manifest import MANIFEST, OWN_FILE
from lightning_sharded.checkpoint.storage.folders import (
    backups_of,
    peek_at_manifest,
    require_replaceable,
)
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.owner import is_abandoned, this_process
from lightning_sharded.init.errors import CheckpointError

HIDDEN_SUFFIX = ".sharded-partial"
REMOVED_SUFFIX = ".sharded-removed"
MARKER_SUFFIX = ".manifest"


def create_marker(target: Location, save_id: str) -> Location:
    """Mark a save to `target` as under way, and return the marker."""
    if target.is_local:  # The owner is in the name, so that no kill leaves a folder without one.
        marker = target.parent / f".{save_id}.{this_process()}{HIDDEN_SUFFIX}"
        os.makedirs(marker.path)
    else:
        marker = target / f"{save_id}{MARKER_SUFFIX}"
        marker.fs.pipe_file(marker.path, this_process().encode())
    return marker


def delete_leftovers(target: Location) -> None:
    """Delete the files of saves that are neither current nor under way."""
    names = [] if target.is_link else list(filter(OWN_FILE.fullmatch, target.names()))
    under_way = _check_hidden_folders(target.parent) if target.is_local else _check_markers(target)
    if not names:
        return
    try:
        current = peek_at_manifest(target).get("files")
    except FileNotFoundError:
        current = {}
    if not isinstance(current, dict):  # The manifest is damaged, so any file may be needed.
        return
    for name in names:
        if name not in current and name.partition(".")[0] not in under_way:
            (target / name).delete_file()


def _check_hidden_folders(parent: Location) -> set[str]:
    """Delete the abandoned ones, and return the saves of the others."""
    under_way = set()
    for name in parent.names():
        if name.startswith(".") and name.endswith(REMOVED_SUFFIX):
            with contextlib.suppress(OSError):  # It may be another user's.
                _delete_tree(parent / name)
        elif name.startswith(".") and name.endswith(HIDDEN_SUFFIX):
            save_id, _, owner = name[1:].removesuffix(HIDDEN_SUFFIX).partition(".")
            with contextlib.suppress(OSError):
                if is_abandoned(parent / name, owner):
                    discard(parent / name)
                    continue
            under_way.add(save_id)
    return under_way


def _check_markers(folder: Location) -> set[str]:
    """Delete the abandoned ones, and return the saves of the others."""
    under_way = set()
    for name in folder.names():
        if OWN_FILE.fullmatch(name) and name.endswith(MARKER_SUFFIX):
            marker = folder / name
            with contextlib.suppress(FileNotFoundError):  # Its save has just ended.
                if is_abandoned(marker, marker.read_bytes().decode(errors="replace")):
                    marker.delete_file()
                else:
                    under_way.add(name.removesuffix(MARKER_SUFFIX))
    return under_way


def remove_checkpoint(target: Location) -> None:
    """Delete a checkpoint, or raise a CheckpointError if `target` is something else.

    A save to `target` that another job has under way is left to finish.
    """
    require_replaceable(target)
    if target.is_local:
        discard_backups(backups_of(target))
        discard(target)
        return
    is_file = target.is_file()
    remove_remote_folder(target)  # First, or a folder under the file's name would come to light.
    if is_file:
        target.delete_file()


def discard_backups(backups: list[Location]) -> None:
    """Delete those of the backups that really are checkpoints."""
    for backup in backups:
        with contextlib.suppress(CheckpointError):  # It only has the name of a backup.
            require_replaceable(backup)
            discard(backup)


def remove_remote_folder(folder: Location) -> None:
    """Delete a checkpoint on an object store, the manifest first."""
    if not (names := folder.names()):
        return
    (folder / MANIFEST).delete_file()
    for name in names:
        if name != MANIFEST and not OWN_FILE.fullmatch(name):
            (folder / name).delete_objects()
    delete_leftovers(folder)


def discard(location: Location) -> None:
    """Delete a local path. It is hidden first, so no half of it is ever taken for a checkpoint."""
    hidden = location.parent / f".{secrets.token_hex(8)}{REMOVED_SUFFIX}"
    try:
        os.rename(location.path, hidden.path)
    except FileNotFoundError:
        return
    _delete_tree(hidden)


def _delete_tree(location: Location) -> None:
    def raise_if_denied(_: Any, __: str, failure: Any) -> None:
        # Other errors come from a job that still uses the folder. A later cleanup finishes it.
        if isinstance(failure[1], PermissionError):
            raise failure[1]

    if location.is_real_folder:
        shutil.rmtree(location.path, onerror=raise_if_denied)
    else:
        location.delete_file()


def is_linked_to(target: Location) -> bool:
    """Whether a link beside `target`, such as `last.ckpt`, leads to it."""
    siblings = (target.parent / name for name in target.parent.names()) if target.is_local else ()
    real = os.path.realpath(target.path)
    return any(s.is_link and s != target and os.path.realpath(s.path) == real for s in siblings)
