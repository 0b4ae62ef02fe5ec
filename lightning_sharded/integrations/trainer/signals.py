"""SIGTERM and SLURM's requeue signal, acted on by all ranks between two training batches.

Lightning's own handlers start collectives wherever the signal finds a rank.
"""

import os
import signal
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.exception_saves import (
    AllRanksStop,
    exception_savers,
)
from lightning_sharded.runtime.sharded_model import ShardedModel


class _Request(IntEnum):
    NOTHING = 0
    STOP = 1
    REQUEUE = 2  # first, since it saves


class Signals:
    """For one Trainer call. Lightning puts the earlier handlers back at its end."""

    def __init__(self, trainer: Trainer, sharded: ShardedModel) -> None:
        self._trainer, self._mesh, self._lockstep = trainer, sharded.mesh, sharded.lockstep
        self._requests: set[_Request] = set()
        self._requeue: Callable[[], Any] | None = None
        self._listens = False
        upstream.before_each_training_batch(trainer, self._act)

    def listen(self) -> None:
        """Take over the signals. Call it once Lightning has registered its own handlers."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._listens or self._mesh.layout.world_size == 1 or not is_main:
            return
        self._listens = True
        signal.signal(signal.SIGTERM, self._on_sigterm)
        environment = getattr(self._trainer.strategy, "cluster_environment", None)
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
            number = environment.requeue_signal or signal.SIGUSR1
            if not callable(upstream.earlier_handler(self._trainer, number)):
                theirs: Any = signal.signal(number, lambda *_: self._requests.add(_Request.REQUEUE))
                self._requeue = lambda: theirs(number, None)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._requests.add(_Request.STOP)
        if callable(users := upstream.earlier_handler(self._trainer, number)):
            users(number, frame)

    def _act(self) -> None:
        """A collective."""
        trainer, own = self._trainer, max(self._requests, default=_Request.NOTHING)
        if not self._lockstep.any_rank(Label.NEXT_BATCH, bool(own)):
            return
        _, request = extremes(own, self._mesh.world.control)
        # A checkpoint does not hold the gradients of an unfinished window.
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        can_save = batches % trainer.accumulate_grad_batches == 0
        if request == _Request.STOP and (can_save or not exception_savers(trainer)):
            upstream.note_sigterm(trainer)
            raise AllRanksStop
        if request == _Request.REQUEUE and self._requeue and can_save:
            self._requests.discard(_Request.REQUEUE)
            with trainer.strategy.store.blocking():  # type: ignore[attr-defined]
                self._requeue()


def detaching_workers(given: Callable[[int], None] | None) -> Callable[[int], None] | None:
    """Return a `worker_init_fn` by which workers leave the rank's process group, under torchrun.

    torchrun signals a rank's whole process group, and a worker's death would be an error.
    """
    return partial(_leave_group, given) if TorchElasticEnvironment.detect() else given


def _leave_group(then: Callable[[int], None] | None, worker: int) -> None:
    os.setpgid(0, 0)  # A worker still ends by itself when its rank does.
    if then is not None:
        then(worker)
