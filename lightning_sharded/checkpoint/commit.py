"""The order of file operations by which a path always holds a whole checkpoint, old or new.

A save writes files under names of its own. Over one of our checkpoints, or on an object store, it
then replaces the manifest. Elsewhere it works in a hidden folder beside the path, and renames that.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Callable, Collection
from typing import IO

from lightning_sharded.checkpoint.location import Location
from lightning_sharded.checkpoint.manifest import MANIFEST, OWN_FILE, CheckpointError

HIDDEN_SUFFIX = ".sharded-partial"
# What Lightning's ModelParallelStrategy and FSDPStrategy, and DeepSpeed, leave in their folders.
FOREIGN_MARKS = ({"meta.pt", ".metadata"}, {"latest", "zero_to_fp32.py"})


def is_ours(location: Location) -> bool:
    names = location.names()
    return MANIFEST in names and any(map(OWN_FILE.fullmatch, names))


def stand_in_for(target: Location) -> Location:
    """Where a checkpoint of another kind waits while ours takes its name.

    No rename swaps a file for a folder. This name is one that `ckpt_path="last"` finds too.
    """
    stem, suffix = os.path.splitext(target.name)
    return target.parent / f"{stem}.replaced{suffix}"


def require_replaceable(target: Location) -> None:
    names = set() if target.is_link else set(target.names())
    is_checkpoint = is_ours(target) or any(marks <= names for marks in FOREIGN_MARKS)
    if not is_checkpoint and not all(map(OWN_FILE.fullmatch, names)):
        raise CheckpointError(
            f"{target} is a folder that is not a checkpoint, so it is left as it is. Give the "
            "checkpoint a name of its own, such as last.ckpt inside that folder."
        )


class Transaction:
    """One save, as the first rank runs it. All ranks write their files into `folder`."""

    def __init__(self, target: Location, single_file: bool = False) -> None:
        require_replaceable(target)
        self.target = target
        self.save_id = secrets.token_hex(8)
        self._lock = contextlib.ExitStack()
        self._committed = False
        overwrites = is_ours(target) and not target.is_link and not single_file
        self._in_place = overwrites or not target.is_local
        self.folder = target if self._in_place else self._hidden_folder()
        if not target.is_local and not single_file and target.is_file():
            raise CheckpointError(
                f"{target} is a single file, and an object store cannot swap it for a folder "
                "safely. Delete it, use another name, or set single_file=True."
            )

    def _hidden_folder(self) -> Location:
        folder = self.target.parent / f".{self.save_id}{HIDDEN_SUFFIX}"
        os.makedirs(folder.path)
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            self._lock.enter_context(_locked(folder, fcntl.LOCK_EX))
        return folder

    def commit(self, manifest: bytes, files: Collection[str]) -> None:
        if self.target.is_local:
            draft = self.folder / f"{self.save_id}.manifest"
            write_file(draft, lambda file: file.write(manifest))
            self.folder.flush_to_disk()
            os.replace(draft.path, (self.folder / MANIFEST).path)
        else:  # An object appears whole or not at all.
            self._committed = True  # A failed request may still have arrived.
            self.target.fs.pipe_file((self.target / MANIFEST).path, manifest)
        self._committed |= self._in_place
        self.folder.flush_to_disk()
        if not self._in_place:
            self._take_name(self.folder)
        self._delete_own_files(lambda name: name not in files, self.target)

    def commit_file(self, write: Callable[[IO[bytes]], object]) -> None:
        draft = self.folder / "file" if self.target.is_local else self.target
        if self.target.is_local:
            write_file(draft, write)
            self._take_name(draft)
            return
        if self.target.is_dir():
            raise CheckpointError(f"{self.target} is a folder. Delete it, or use another name.")
        with draft.fs.transaction:
            write_file(draft, write)

    def _take_name(self, draft: Location) -> None:
        target, stand_in = self.target, stand_in_for(self.target)
        replaces_file = draft.is_file() and not (target.is_dir() and not target.is_link)
        displaces = target.exists() and not replaces_file
        if displaces:
            if stand_in.exists():
                remove_checkpoint(stand_in)
            os.rename(target.path, stand_in.path)
        os.replace(draft.path, target.path)
        target.parent.flush_to_disk()
        if stand_in.exists():
            remove_checkpoint(stand_in)

    def close(self) -> None:
        """Delete what a failed save wrote, and what killed ones left."""
        self._lock.close()
        with contextlib.suppress(OSError):  # The next save tries again.
            if self._in_place and not self._committed:
                self._delete_own_files(lambda name: name.startswith(self.save_id), self.folder)
            if not self._in_place and self.folder.exists():
                self.folder.delete()
            _delete_abandoned(self.target.parent)

    @staticmethod
    def _delete_own_files(unwanted: Callable[[str], bool], folder: Location) -> None:
        for name in folder.names():
            if OWN_FILE.fullmatch(name) and unwanted(name):
                (folder / name).delete()


def write_file(location: Location, write: Callable[[IO[bytes]], object]) -> None:
    try:
        with location.open("wb") as file:
            write(file)
        location.flush_to_disk()
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__  # torch.save hides a full disk behind its own error.
        if cause is None or cause.errno is None:
            raise
        raise OSError(cause.errno, cause.strerror, str(location)) from None


def remove_checkpoint(target: Location) -> None:
    if not target.exists():
        return
    require_replaceable(target)
    if target.is_link or not target.is_dir():
        target.delete()
    elif target.is_local:  # Hidden first, so that no half of it is ever taken for a checkpoint.
        hidden = target.parent / f".{secrets.token_hex(8)}{HIDDEN_SUFFIX}"
        os.rename(target.path, hidden.path)
        hidden.delete()
    else:
        if (target / MANIFEST).exists():
            (target / MANIFEST).delete()
        target.delete()


def is_linked_to(target: Location) -> bool:
    siblings = (target.parent / name for name in target.parent.names()) if target.is_local else ()
    real = os.path.realpath(target.path)
    return any(s.is_link and s != target and os.path.realpath(s.path) == real for s in siblings)


def _delete_abandoned(parent: Location) -> None:
    for name in parent.names() if parent.is_local else ():
        if name.startswith(".") and name.endswith(HIDDEN_SUFFIX):
            # Another job's save may be under way in this folder. It holds the lock then.
            with (
                contextlib.suppress(OSError),
                _locked(parent / name, fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                (parent / name).delete()


def _locked(folder: Location, how: int) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder.path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, how)
        return stack.pop_all()
