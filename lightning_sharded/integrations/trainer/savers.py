"""Getting a Trainer's `ModelCheckpoint` callbacks ready for our way of saving."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.integrations.trainer import averaging


def savers_of(trainer: Trainer) -> list[ModelCheckpoint]:
    """Return the Trainer's `ModelCheckpoint` callbacks."""
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


@contextlib.contextmanager
def savers_of_a_run(trainer: Trainer) -> Iterator[None]:
    """Surround a fit or an evaluation."""
    for saver in savers_of(trainer):  # A checkpoint that holds a Path would not load safely.
        saver.dirpath = saver.dirpath and os.fspath(saver.dirpath)
    try:
        yield
    finally:
        averaging.release(trainer)
        # A sweep keeps each trial's callback for its best path, and must not so keep the model
        # and its process groups. Lightning sets these methods of the model anew for each run.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for name in ("log", "log_dict"):
                vars(callback).pop(name, None)


def folders_saved_to(trainer: Trainer) -> list[str]:
    """Return the folder of each `ModelCheckpoint` that will save. They are known after `setup`."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return []
    saving = [saver for saver in savers_of(trainer) if saver.save_top_k or saver.save_last]
    return [os.fspath(saver.dirpath) for saver in saving if saver.dirpath]


def prepare_savers(trainer: Trainer, store: CheckpointStore) -> None:
    """Check their folders, and show them the saves under way. All ranks call it, after `setup`."""
    for folder in folders_saved_to(trainer):
        store.require_usable(folder)
    for saver in savers_of(trainer):
        if type(saver).file_exists is ModelCheckpoint.file_exists:
            vars(saver)["file_exists"] = partial(_file_exists, saver)


def _file_exists(saver: ModelCheckpoint, filepath: Any, trainer: Trainer) -> bool:
    """Lightning's would give a save the name of one that is still being written."""
    strategy = trainer.strategy
    if not isinstance(store := getattr(strategy, "store", None), CheckpointStore):
        return ModelCheckpoint.file_exists(saver, filepath, trainer)  # in a later Trainer
    strategy.barrier()  # Ranks that are out of step get an error there, and do not hang.
    return store.will_exist(filepath)
