"""Choosing the checkpoint that `ckpt_path="last"` or a requeued SLURM job resumes from.

Lightning chooses on each rank, before the ranks can talk, and takes a storage error for "no
checkpoint". Here the first rank chooses for all, just before the checkpoint is opened.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.storage.folders import committed_at
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.retries import with_retries
from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.integrations.trainer import upstream

_REQUEUE_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")


@dataclass
class _Choice:
    """Stands for `ckpt_path` until the ranks have started."""

    given: str | None
    lightnings: Callable[[], Any]


def choose_on_first_rank(trainer: Trainer) -> None:
    """Have this Trainer put off a choice that needs a look at storage. Call it before each run."""

    def put_off(given: Any, lightnings: Callable[[], Any]) -> Any:
        may_be_requeued = given is None and SLURMEnvironment.detect()
        needs_a_look = given == "hpc" or may_be_requeued or _means_last(trainer, given)
        return _Choice(given, lightnings) if needs_a_look else lightnings()

    def choose(choice: Any, weights_only: bool | None) -> Any:
        if not isinstance(choice, _Choice):
            return choice
        store: CheckpointStore = trainer.strategy.store  # type: ignore[attr-defined]
        search = _Search(trainer, store, weights_only)
        return store.decide_on_first_rank(lambda: search.path_for(choice))

    upstream.around_choice_of_checkpoint(trainer, put_off, choose)


def _means_last(trainer: Trainer, given: Any) -> bool:
    """With `OnExceptionCheckpoint`, Lightning takes no path for "last"."""
    if given is not None or trainer.state.fn != TrainerFn.FITTING:
        return bool(given == "last")
    return any(isinstance(each, OnExceptionCheckpoint) for each in trainer.checkpoint_callbacks)


class _Search:
    def __init__(self, trainer: Trainer, store: CheckpointStore, weights_only: bool | None) -> None:
        self._trainer, self._store = trainer, store
        self._weights_only = store.weights_only if weights_only is None else weights_only
        callbacks = trainer.checkpoint_callbacks
        self._savers = [each for each in callbacks if isinstance(each, ModelCheckpoint)]
        self._on_exception = [
            e.ckpt_path for e in callbacks if isinstance(e, OnExceptionCheckpoint)
        ]

    def path_for(self, choice: _Choice) -> Any:
        means_last = _means_last(self._trainer, choice.given)
        found = with_retries(lambda: self._newest(choice.given, means_last))
        if found is not None:
            return str(found)
        if not means_last:
            return choice.lightnings()
        rank_zero_warn('ckpt_path="last" is set, but there is no last checkpoint. Starting afresh.')
        return None

    def _newest(self, given: str | None, means_last: bool) -> Location | None:
        is_on_slurm = SLURMEnvironment.detect()
        requeued = self._saved_for_requeue() if given is not None or is_on_slurm else []
        for location in _newest_first([*(self._saved_as_last() if means_last else ()), *requeued]):
            if given != "last" or location not in requeued or self._is_of_this_run(location):
                return location
        return None

    def _saved_for_requeue(self) -> list[Location]:
        folder = self._store.location_of(self._trainer.default_root_dir)
        return [folder / name for name in folder.names() if _REQUEUE_NAME.fullmatch(name)]

    def _saved_as_last(self) -> list[Location]:
        found = [self._store.location_of(path) for path in self._on_exception]
        for saver in self._savers:
            folder = self._store.location_of(saver.dirpath or "")
            found += [folder / name for name in folder.names() if _is_last(saver, name)]
        return found

    def _is_of_this_run(self, requeued: Location) -> bool:
        """The jobs of a sweep may share a working directory, where they all save to requeue."""
        if not self._savers:
            return SLURMEnvironment.detect()
        states = open_checkpoint(requeued, self._weights_only).get("callbacks", {}).values()
        folders = [state.get("dirpath") for state in states if isinstance(state, dict)]
        return any(saver.dirpath in folders for saver in self._savers)


def _is_last(saver: ModelCheckpoint, name: str) -> bool:
    stem, extension = os.path.splitext(name)
    return extension == saver.FILE_EXTENSION and stem.startswith(saver.CHECKPOINT_NAME_LAST)


def _newest_first(locations: Iterable[Location]) -> list[Location]:
    """Leave out the saves that never finished."""
    times = {each: time for each in locations if (time := committed_at(each)) is not None}

    def order(each: Location) -> tuple[float, bool, int, str]:
        # An object store keeps times to the second. Of two equal ones, last-v10 follows last-v9.
        return times[each], bool(_REQUEUE_NAME.fullmatch(each.name)), len(each.name), each.name

    return sorted(times, key=order, reverse=True)
