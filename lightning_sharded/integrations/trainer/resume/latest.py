"""Choosing the checkpoint that `ckpt_path="last"` or a requeued SLURM job resumes from.

Lightning chooses on each rank, before the ranks can talk, and takes a storage error for "no
checkpoint". Here the first rank chooses for all, just before the checkpoint is opened.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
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
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.resume import requeue
from lightning_sharded.integrations.trainer.savers import savers_of


@dataclass
class _Choice:
    """Stands for `ckpt_path` until the ranks have started."""

    given: str | None
    lightnings: Callable[[], Any]
    # If not, Lightning names the folder after the logger's version, which each restart raises.
    names_its_folder: bool


def choose_on_first_rank(trainer: Trainer) -> None:
    """Have this Trainer put off a choice that needs a look at storage. Call it before each run."""

    def put_off(given: Any, lightnings: Callable[[], Any]) -> Any:
        is_fit = trainer.state.fn == TrainerFn.FITTING
        may_be_requeued = given is None and is_fit and SLURMEnvironment.detect()
        if given == "hpc" or may_be_requeued or _means_last(trainer, given):
            return _Choice(given, lightnings, names_its_folder=bool(_folders_of(trainer)))
        return lightnings()

    def choose(choice: Any, weights_only: bool | None) -> Any:
        if not isinstance(choice, _Choice):
            return choice
        store = _store_of(trainer)
        store.wait_on_all_ranks()
        return store.decide_on_first_rank(_Search(trainer, choice, weights_only).path)

    def path_for_requeue(folder: Any) -> str:
        store, claim = _store_of(trainer), requeue.Claim.of_this_job(_folders_of(trainer))
        claim_path = partial(requeue.claim_path, store.location_of(folder), claim)
        return store.decide_on_first_rank(partial(with_retries, claim_path))

    upstream.around_choice_of_checkpoint(trainer, put_off, choose)
    upstream.name_saves_for_requeue(trainer, path_for_requeue)


def _store_of(trainer: Trainer) -> CheckpointStore:
    store: CheckpointStore = trainer.strategy.store  # type: ignore[attr-defined]
    return store


def _folders_of(trainer: Trainer) -> list[str]:
    return [os.fspath(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath]


def _means_last(trainer: Trainer, given: Any) -> bool:
    """With `OnExceptionCheckpoint`, Lightning takes no path for "last"."""
    if given is not None or trainer.state.fn != TrainerFn.FITTING:
        return bool(given == "last")
    return any(isinstance(each, OnExceptionCheckpoint) for each in trainer.checkpoint_callbacks)


class _Search:
    def __init__(self, trainer: Trainer, choice: _Choice, weights_only: bool | None) -> None:
        self._trainer, self._store, self._choice = trainer, _store_of(trainer), choice
        self._weights_only = self._store.weights_only if weights_only is None else weights_only
        self._means_last = _means_last(trainer, choice.given)
        self._own = requeue.Claim.of_this_job(_folders_of(trainer))
        callbacks = trainer.checkpoint_callbacks
        self._savers = savers_of(trainer)
        self._on_exception = [
            e.ckpt_path for e in callbacks if isinstance(e, OnExceptionCheckpoint)
        ]

    def path(self) -> Any:
        if (found := with_retries(self._newest)) is not None:
            return str(found)
        if not self._means_last:
            return self._choice.lightnings()
        others = _newest_first(self._saved(lambda saver, name: name.endswith(saver.FILE_EXTENSION)))
        rank_zero_warn(
            'ckpt_path="last" is set, but there is no last checkpoint. Starting afresh. '
            "ModelCheckpoint saves one with save_last=True."
            + (f" To resume from {others[0]} instead, pass it as ckpt_path." if others else "")
        )
        return None

    def _newest(self) -> Location | None:
        found = []
        if self._means_last:
            found = [*map(self._store.location_of, self._on_exception), *self._saved(_is_last)]
        if self._choice.given is not None or SLURMEnvironment.detect():
            found += self._saved_for_requeue()
        return next(filter(self._is_of_this_run, _newest_first(found)), None)

    def _saved(self, is_wanted: Callable[[ModelCheckpoint, str], bool]) -> list[Location]:
        found = []
        for saver in self._savers:
            folder = self._store.location_of(saver.dirpath or "")
            found += [folder / name for name in folder.names() if is_wanted(saver, name)]
        return found

    def _saved_for_requeue(self) -> list[Location]:
        """With no path, Lightning takes any job's. That is kept for a job that has saved none."""
        folder = self._store.location_of(self._trainer.default_root_dir)
        found = requeue.saved_for_requeue(folder)
        if self._choice.given == "last":
            return found
        whole = _newest_first(found)
        return [each for each in whole if self._is_this_job(requeue.claim_of(each))] or whole

    def _is_this_job(self, claim: requeue.Claim | None) -> bool:
        own = self._own
        return claim is not None and (claim.job, claim.array_task) == (own.job, own.array_task)

    def _is_of_this_run(self, checkpoint: Location) -> bool:
        """The jobs of a sweep may share a working directory, where they all save to requeue."""
        if not requeue.is_for_requeue(checkpoint) or self._choice.given == "hpc":
            return True
        claim = requeue.claim_of(checkpoint)
        if self._choice.given is None or not self._savers:
            is_other_task = claim is not None and claim.array_task != self._own.array_task
            return SLURMEnvironment.detect() and not is_other_task
        if self._is_this_job(claim) and not self._choice.names_its_folder:
            return True
        folders = self._folders_in(checkpoint) if claim is None else claim.folders
        return any(folder in folders for folder in self._own.folders)

    def _folders_in(self, checkpoint: Location) -> list[Any]:
        try:
            states = open_checkpoint(checkpoint, self._weights_only).get("callbacks", {}).values()
        except CheckpointError as error:
            rank_zero_warn(f"{checkpoint} is passed over, since it may be another run's: {error}")
            return []
        return [state.get("dirpath") for state in states if isinstance(state, dict)]


def _is_last(saver: ModelCheckpoint, name: str) -> bool:
    """The name may be a template, such as "{epoch}-last"."""
    stem, extension = os.path.splitext(name)
    pattern = ".*".join(map(re.escape, re.split(r"\{.*?\}", saver.CHECKPOINT_NAME_LAST)))
    return extension == saver.FILE_EXTENSION and re.match(pattern, stem) is not None


def _newest_first(locations: Iterable[Location]) -> list[Location]:
    """Leave out the saves that never finished."""
    times = {each: time for each in locations if (time := committed_at(each)) is not None}

    def order(each: Location) -> tuple[float, bool, int, str]:
        # An object store keeps times to the second. Of two equal ones, last-v10 follows last-v9.
        return times[each], requeue.is_for_requeue(each), len(each.name), each.name

    return sorted(times, key=order, reverse=True)
