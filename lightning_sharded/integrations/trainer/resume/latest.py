"""Finding the checkpoint that `ckpt_path="last"` or SLURM's requeue means, on an object store.

Lightning looks for "last" on the local disk whatever the URL, and takes the highest `hpc_ckpt_`
even if its save never finished. On a local disk, an unfinished save has no such name.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.storage.folders import committed_at
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.integrations.trainer import upstream

_REQUEUE_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def find_remote_checkpoints(trainer: Trainer, store: CheckpointStore) -> None:
    """Have this Trainer resolve "last" and "hpc" on object stores too. Call it before each run."""
    upstream.around_newest_requeue_number(trainer, partial(_newest_requeue_number, trainer, store))
    upstream.around_choice_of_checkpoint(trainer, partial(_choose, trainer, store))


def _newest_requeue_number(
    trainer: Trainer, store: CheckpointStore, lightnings: Callable[[], int | None]
) -> int | None:
    folder = store.location_of(trainer.default_root_dir)
    if folder.is_local:
        return lightnings()
    matches = filter(None, map(_REQUEUE_NAME.fullmatch, folder.names()))
    newest_first = sorted(matches, key=lambda match: -int(match[1]))
    whole = (match for match in newest_first if committed_at(folder / match[0]) is not None)
    return next((int(match[1]) for match in whole), None)


def _choose(
    trainer: Trainer, store: CheckpointStore, given: Any, lightnings: Callable[[], Any]
) -> Any:
    if not _means_last(trainer, given):
        return lightnings()
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    on_exception = [c.ckpt_path for c in callbacks if isinstance(c, OnExceptionCheckpoint)]
    candidates = [store.location_of(path) for path in on_exception]
    folders = {
        callback: store.location_of(upstream.folder_of(callback, trainer))
        for callback in callbacks
        if isinstance(callback, ModelCheckpoint)
    }
    if all(location.is_local for location in (*candidates, *folders.values())):
        return lightnings()
    for callback, folder in folders.items():
        candidates += [folder / name for name in folder.names() if _is_last(callback, name)]
    times = {str(location): _time_of(location) for location in candidates}
    # An object store keeps times to the second. Of two equal ones, last-v10 follows last-v9.
    whole = [(time, len(path), path) for path, time in times.items() if time is not None]
    if not whole:
        rank_zero_warn('ckpt_path="last" is set, but there is no last checkpoint. Starting afresh.')
        return None
    return max(whole)[-1]


def _means_last(trainer: Trainer, given: Any) -> bool:
    """With `OnExceptionCheckpoint`, Lightning takes no path for "last", unless SLURM requeued."""
    if given is not None or trainer.state.fn != TrainerFn.FITTING:
        return bool(given == "last")
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if not any(isinstance(callback, OnExceptionCheckpoint) for callback in callbacks):
        return False
    return not (SLURMEnvironment.detect() and upstream.requeue_checkpoint(trainer))


def _is_last(callback: ModelCheckpoint, name: str) -> bool:
    stem, extension = os.path.splitext(name)
    return extension == callback.FILE_EXTENSION and stem.startswith(callback.CHECKPOINT_NAME_LAST)


def _time_of(checkpoint: Location) -> float | None:
    if not checkpoint.is_local:
        return committed_at(checkpoint)
    return checkpoint.modified() if checkpoint.leads_somewhere() else None
