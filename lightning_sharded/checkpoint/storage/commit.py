"""The order of file operations by which a path always holds a whole checkpoint, old or new.

A save writes files under names of its own: locally in a hidden folder beside the path, and on an
object store under the path. One rename or one put then commits it. Other jobs may save to the same
path meanwhile, and the last to commit wins. `cleanup.py` says how they spare each other's files.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from typing import IO

from lightning_sharded.checkpoint.format.manifest import MANIFEST
from lightning_sharded.checkpoint.storage.cleanup import (
    create_marker,
    delete_leftovers,
    discard,
    discard_backups,
    remove_remote_folder,
)
from lightning_sharded.checkpoint.storage.folders import (
    backups_of,
    is_ours,
    new_backup_of,
    require_replaceable,
)
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError

# How an operation fails if another job has changed the path since we looked at it.
PATH_CHANGED = {
    errno.ENOENT,
    errno.EEXIST,
    errno.ENOTEMPTY,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.ESTALE,
}
COMMIT_ATTEMPTS = 100
# How Mountpoint, gcsfuse and the like refuse.
CANNOT_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EMFILE}


class Transaction:
    """One save, as the first rank runs it. All ranks write their files into `folder`."""

    def __init__(self, target: Location, single_file: bool = False) -> None:
        require_replaceable(target)
        if not target.is_local:
            _require_same_kind(target, single_file)
        self.target = target
        self.save_id = secrets.token_hex(8)
        is_one_object = single_file and not target.is_local
        self._marker = None if is_one_object else create_marker(target, self.save_id)
        self.folder = self._marker if self._marker and target.is_local else target
        self._may_yet_commit = False
        self._outdated: list[Location] = []

    def commit(self, manifest: bytes, files: Collection[str]) -> None:
        """Make the written `files` the checkpoint at the target, in one atomic step."""
        if self._marker is None or not self._marker.exists():
            raise CheckpointError(
                f"The save to {self.target} took more than a day, so another job deleted its "
                "files. Save again."
            )
        if self.target.is_local:
            write_file(self.folder / MANIFEST, lambda file: file.write(manifest))
            self.folder.flush_to_disk()
            self._publish(lambda: self._place_folder(files))
            return
        self._may_yet_commit = True  # A request that fails here may still arrive.
        self.target.fs.pipe_file((self.target / MANIFEST).path, manifest)
        self._may_yet_commit = False

    @property
    def draft(self) -> Location:
        """Where a single file is written."""
        return self.folder / "file" if self.target.is_local else self.target

    @contextlib.contextmanager
    def new_file(self) -> Iterator[IO[bytes]]:
        """Open the `draft`. An object appears as this context ends, unless an error ends it."""
        upload = contextlib.nullcontext() if self.target.is_local else self.target.fs.transaction
        with upload, closing(self.draft.open("wb")) as file:
            yield file
        self.draft.flush_to_disk()

    def commit_draft(self) -> None:
        """Put the single file at the target, in one atomic step."""
        if self.target.is_local:
            self._publish(lambda: self._place_file(self.draft))

    def _publish(self, place: Callable[[], None]) -> None:
        for attempt in range(1, COMMIT_ATTEMPTS + 1):
            # Listed first: a backup that another job makes later may be the only checkpoint.
            self._outdated = backups_of(self.target)
            try:
                place()
                break
            except OSError as error:
                if error.errno not in PATH_CHANGED or attempt == COMMIT_ATTEMPTS:
                    raise
        self.target.parent.flush_to_disk()
        discard_backups(self._outdated)

    def _place_folder(self, files: Collection[str]) -> None:
        target = self.target
        if not target.exists():
            _rename(self.folder, target)
        elif target.is_real_folder and is_ours(target, set(target.names())):
            self._move_into_target(files)
        else:
            self._displace_target(self.folder)

    def _place_file(self, draft: Location) -> None:
        if self.target.is_real_folder:
            self._displace_target(draft)
        else:
            _rename(draft, self.target)

    def _displace_target(self, draft: Location) -> None:
        require_replaceable(self.target)
        backup = new_backup_of(self.target)
        _rename(self.target, backup)
        self._outdated.append(backup)
        os.replace(draft.path, self.target.path)

    def _move_into_target(self, files: Collection[str]) -> None:
        """By descriptor, so that all files go to one folder, whatever happens to its name."""
        descriptor = os.open(self.target.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for names in (files, [MANIFEST]):
                for name in names:
                    os.replace((self.folder / name).path, name, dst_dir_fd=descriptor)
                os.fsync(descriptor)
        except OSError as error:
            # If another job removed or replaced the folder, that counts as coming after this save.
            if error.errno not in PATH_CHANGED or _is_at(descriptor, self.target):
                raise
        finally:
            os.close(descriptor)

    def close(self) -> None:
        """Delete what this save replaced or failed to commit, and what killed ones left."""
        target = self.target
        with contextlib.suppress(OSError):  # The next save tries again.
            if target.is_local:
                discard(self.folder)
            elif self._marker is not None and not self._may_yet_commit:
                self._marker.delete_file()
            # Two first saves may put a file and a folder under one name. Loads take the file.
            if not target.is_local and target.is_file():
                remove_remote_folder(target)
            else:
                delete_leftovers(target)


def require_renames(folder: Location, single_file: bool) -> None:
    """Raise a CheckpointError if a save could not be committed in this local folder."""
    while not folder.is_dir():
        folder = folder.parent
    try:
        probe = create_marker(folder / "probe", secrets.token_hex(8))
    except OSError:  # A save says why it cannot write. A run may need none.
        return
    try:
        with contextlib.suppress(OSError):
            os.mkdir((probe / "folder").path)
            file = probe / "folder" / "file"  # Some can rename a folder only if it is empty.
            file.open("wb").close()
            _rename(file if single_file else file.parent, probe / "renamed", shown=folder)
    finally:
        shutil.rmtree(probe.path, ignore_errors=True)


def _rename(source: Location, target: Location, shown: Location | None = None) -> None:
    try:
        os.replace(source.path, target.path)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        raise CheckpointError(
            f"A save cannot be committed in {shown or target.parent}, where renaming fails "
            f"({error.strerror}). If that is a mounted bucket, give its URL, such as s3:// or "
            "gs://, in place of the path."
        ) from None


def _require_same_kind(target: Location, single_file: bool) -> None:
    is_file = target.is_file()
    if is_file and not single_file:
        raise CheckpointError(
            f"{target} is a single file, and an object store cannot swap it for a folder "
            "safely. Delete it, use another name, or set single_file=True."
        )
    if single_file and not is_file and target.is_dir():
        raise CheckpointError(f"{target} is a folder. Delete it, or use another name.")


def _is_at(descriptor: int, location: Location) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(location.path))
    except OSError:
        return False


def write_file(location: Location, write: Callable[[IO[bytes]], object]) -> None:
    """Have `write` fill the file, and flush it to disk. An OSError names the file."""
    with naming_the_file(location):
        with location.open("wb") as file:
            write(file)
        location.flush_to_disk()


@contextlib.contextmanager
def closing(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Close the file. After an error, a second one from its last bytes must not hide the first."""
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        raise
    file.close()


@contextlib.contextmanager
def naming_the_file(location: Location) -> Iterator[None]:
    """Return a context in which an error of the file system says which file it is about."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__  # torch.save hides a full disk behind its own error.
        if cause is None or cause.errno is None:
            raise
        raise OSError(cause.errno, cause.strerror, str(location)) from None
