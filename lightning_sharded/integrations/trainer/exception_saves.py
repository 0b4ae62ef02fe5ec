"""Callbacks that save on an exception. A save needs all ranks, and an error may reach only one."""

import logging
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

log = logging.getLogger(__name__)
SAVES_ARE_LIMITED = "_sharded2d_restrains_saves"


class AllRanksStop(SIGTERMException):
    """Raised by agreement and between two batches, so collectives may follow it."""


def exception_savers(trainer: Trainer) -> list[Checkpoint]:
    """Return the Trainer's callbacks that save on an exception."""
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, OnExceptionCheckpoint)
        or getattr(callback, "save_on_exception", False)
    ]


def limit_exception_saves(trainer: Trainer) -> None:
    """Let those callbacks save only when all ranks stop together, and warn of that.

    It holds for this Trainer's life, since `on_fit_end` may still raise after the strategy's
    teardown.
    """
    vars(trainer)[SAVES_ARE_LIMITED] = True
    for callback in exception_savers(trainer):
        vars(callback)["on_exception"] = partial(_on_exception, callback)
        rank_zero_warn(
            f"{type(callback).__name__} saves on SIGTERM, but not on an error or Ctrl-C, after "
            "which the ranks cannot save together. For those, use ModelCheckpoint with "
            "every_n_train_steps or train_time_interval."
        )


def _on_exception(
    callback: Any, trainer: Trainer, pl_module: LightningModule, exception: BaseException
) -> None:
    if isinstance(exception, AllRanksStop) or SAVES_ARE_LIMITED not in vars(trainer):
        type(callback).on_exception(callback, trainer, pl_module, exception)
    else:
        log.warning(f"{type(callback).__name__} saves nothing: a sharded save needs all ranks.")
