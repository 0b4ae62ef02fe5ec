"""Saving, loading and removing checkpoints, in the foreground or in the background."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.background import Background
from lightning_sharded.checkpoint.export.plain import load_full_checkpoint
from lightning_sharded.checkpoint.file.write import write_to_file
from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.snapshot import Snapshot, take_snapshot
from lightning_sharded.checkpoint.storage.cleanup import is_linked_to, remove_checkpoint
from lightning_sharded.checkpoint.storage.commit import require_renames
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.retries import with_retries
from lightning_sharded.checkpoint.storage.staging import Staging
from lightning_sharded.checkpoint.tree import Path, map_leaves
from lightning_sharded.checkpoint.write import write_to_folder
from lightning_sharded.comm.agreement import (
    first_rank_where,
    share_errors,
    value_of_rank,
)
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.tensors.shards import gather_whole, is_sharded

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def with_whole_tensors(state: dict[str, Any], keeps: bool) -> dict[str, Any]:
    """Return a copy with whole tensors on the CPU if this rank `keeps` them, or else empty ones.

    All ranks must call it. The device holds one whole tensor at a time.
    """
    copies: dict[int, Tensor] = {}

    def whole(_: Path, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in copies:
            gathered = gather_whole(value) if is_sharded(value) else value
            kept = gathered if keeps else gathered.new_empty(0)
            copies[id(value)] = kept.detach().to("cpu", copy=True)
        return copies[id(value)]

    plain: dict[str, Any] = map_leaves(whole, state)
    return plain


def _remove(location: Location) -> None:
    """An old checkpoint that stays is no reason to end a run."""
    try:
        with_retries(partial(remove_checkpoint, location))
    except OSError as error:
        warnings.warn(f"{location} could not be removed, so it stays: {error}", stacklevel=2)


class CheckpointStore:
    """Writes and reads checkpoint dicts that hold sharded tensors.

    `ShardedCheckpointIO` documents the arguments. After `connect`, all ranks must call each method.
    """

    def __init__(
        self,
        *,
        async_save: bool = False,
        single_file: bool | Literal["auto"] = "auto",
        save_frozen: bool = True,
        weights_only: bool = True,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not (isinstance(single_file, bool) or single_file == "auto"):
            raise ValueError(f'single_file={single_file!r} is unknown. Use "auto", True or False.')
        self.async_save = async_save
        self.single_file = single_file
        self.save_frozen = save_frozen
        self.weights_only = weights_only
        self.storage_options = storage_options
        self._start_unconnected()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and none of the process groups, threads or buffers."""
        unused = object.__new__(type(self))
        vars(unused).update(vars(self))
        unused._start_unconnected()
        return vars(unused)

    def _start_unconnected(self) -> None:
        # Under another strategy there is no mesh, and rank 0 alone saves whole tensors.
        self._mesh: Mesh | None = None
        self._background_group: dist.ProcessGroup | None = None
        self._background = Background()
        self._staging = Staging()
        self._staged: Snapshot | None = None
        self._must_block = False
        self._needs_weights = True
        self._unwanted: list[Location] = []
        # The latest job for each path, and whether the path exists after it.
        self._pending: dict[Location, tuple[Future[None], bool]] = {}

    def connect(self, mesh: Mesh, must_block: bool = False, needs_weights: bool = True) -> None:
        """Work over this mesh from now on. Without one, this process saves alone.

        With `must_block`, every save is on disk when it returns. Without `needs_weights`, a
        load takes a dict that has no "state_dict".
        """
        self._needs_weights = needs_weights
        if self._mesh is not None and self._mesh is not mesh:
            self._background.wait()
            self._mesh.users.discard(self)
        mesh.users.add(self)
        self._mesh = mesh
        self._background_group = mesh.background_group if self.async_save else None
        # A link or an upload may follow as soon as a save returns, so it must exist by then.
        self._must_block = must_block

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Return a context in which a save is on disk when it returns."""
        self._background.wait()
        before, self._must_block = self._must_block, True
        try:
            yield
        finally:
            self._must_block = before

    @property
    def _in_background(self) -> bool:
        return self.async_save and not self._must_block

    @property
    def _group(self) -> dist.ProcessGroup | None:
        return None if self._mesh is None else self._mesh.world.control

    @property
    def _is_first_rank(self) -> bool:
        return self._mesh is None or self._mesh.world.rank == 0

    def location_of(self, path: PathLike, options: dict[str, Any] | None = None) -> Location:
        """Return the path on its file system, with this store's options. Any rank may call it."""
        return Location.of(path, {**(self.storage_options or {}), **(options or {})})

    def writes_folder(self, path: PathLike) -> bool:
        """Whether a save to this path makes a folder, and not a file. Any rank may call it."""
        return self.single_file is not True and self._is_for_folder(self.location_of(path))

    def _is_for_folder(self, target: Location) -> bool:
        return not (target.is_local if self.single_file == "auto" else self.single_file)

    def decide_on_first_rank(self, decide: Callable[[], T]) -> T:
        """Return what `decide` returns on the first rank, or raise its error, on all ranks."""
        own = share_errors(lambda: decide() if self._is_first_rank else None, self._group)
        return cast(T, value_of_rank(own, 0, self._group))

    def will_exist(self, path: PathLike) -> bool:
        """Whether anything has this name once the saves and removals so far are done."""

        def look() -> bool:
            location = self.location_of(path)
            job, exists_after = self._pending.get(location, (None, False))
            return location.leads_somewhere() if job is None or job.done() else exists_after

        return self.decide_on_first_rank(partial(with_retries, look))

    def require_usable(self, folder: PathLike) -> None:
        """Raise a CheckpointError if it is known already that a save to this folder would fail."""

        def check() -> None:
            if (location := self.location_of(folder)).is_local:
                require_renames(location, single_file=not self._is_for_folder(location))

        self.decide_on_first_rank(check)

    def _submit(self, job: Callable[[], None], target: Location, is_save: bool) -> None:
        """All ranks submit a save, and the first alone a removal."""
        self._pending = {key: own for key, own in self._pending.items() if not own[0].done()}
        group = self._background_group if is_save else None
        self._pending[target] = self._background.submit(job, group), is_save

    def wait_on_all_ranks(self) -> None:
        """Finish the jobs in the background. One that has failed on any rank is an error on all."""
        share_errors(self._background.wait, self._group)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None
    ) -> None:
        """Write the checkpoint to `path`, which keeps its old one until the new one is whole."""
        target = share_errors(lambda: self.location_of(path, storage_options), self._group)
        self._unwanted = [location for location in self._unwanted if location != target]
        self._save(checkpoint, target)
        self._remove_unwanted()

    def _save(self, checkpoint: dict[str, Any], target: Location) -> None:
        is_file = not self._is_for_folder(target)
        write = write_to_file if is_file else write_to_folder
        take = partial(take_snapshot, checkpoint, self._is_first_rank, is_file)
        snapshot = share_errors(take, self._group)
        if not self._in_background:
            self.wait_on_all_ranks()
            write(snapshot, target, self._group)
            return
        # With save_last=True one step is saved twice, and one copy serves both.
        staged = self._staged
        same = False
        if staged is not None and staged.summary == snapshot.summary:
            same = snapshot.has_values_of(staged)
        if first_rank_where(not same, self._group) is None and staged:
            # In this snapshot's order, by which a file's pickle numbers them.
            tensors = {key: staged.tensors[key] for key in snapshot.tensors}
            self._staged = replace(snapshot, tensors=tensors)
        else:
            self.wait_on_all_ranks()
            self._staged = share_errors(partial(self._staging.copy, snapshot), self._group)
        self._save_in_background(partial(write, self._staged, target), target)

    def _save_in_background(
        self, save: Callable[[dist.ProcessGroup | None], None], target: Location
    ) -> None:
        def job() -> None:  # It holds this store, and so keeps others from reusing the mesh.
            save(self._background_group)

        self._submit(job, target, is_save=True)

    def load_checkpoint(
        self, path: PathLike, map_location: Any | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return the checkpoint at `path`. With a mesh, its large tensors are still on disk.

        `map_location` is ignored, since each shard goes to its own device.
        """
        self._background.wait()
        safely = self.weights_only if weights_only is None else weights_only
        if self._mesh is None:
            return load_full_checkpoint(
                path, weights_only=safely, storage_options=self.storage_options
            )
        location = share_errors(lambda: self.location_of(path), self._group)
        return open_checkpoint(location, safely, self._group, self._needs_weights)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Delete the checkpoint, once earlier saves are done and no link leads to it."""
        if self._is_first_rank:
            self._unwanted.append(self.location_of(path))
        self._remove_unwanted()

    def _remove_unwanted(self) -> None:
        """After the saves so far are committed, and once `last.ckpt` links elsewhere."""
        for location in [own for own in self._unwanted if not is_linked_to(own)]:
            self._unwanted.remove(location)
            if self._in_background:
                self._submit(partial(_remove, location), location, is_save=False)
            else:
                _remove(location)

    def teardown(self) -> None:
        """Wait for saves in the background. It starts no collective, so it may follow an error."""
        self._remove_unwanted()
        self._staging, self._staged = Staging(), None
        self._background.wait()
