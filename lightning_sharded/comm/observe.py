"""Showing what a rank is doing: in the debug log, in a profile, and in the error of a timeout."""

import logging
from typing import Any

import torch
import torch.distributed as dist

from lightning_sharded.comm.agreement import is_lost_connection
from lightning_sharded.comm.messages import name_ranks
from lightning_sharded.comm.upstream import is_profiling
from lightning_sharded.comm.waiting import WaitTimer

logger = logging.getLogger("lightning_sharded")


class Observed:
    """A context around work that involves other ranks, such as a collective or the wait for one.

    It costs next to nothing unless the logger is at debug level or a profiler is recording.

    Args:
        action: A verb, such as "gather".
        subject: What it acts on, such as "net.layers.0".
        group: The ranks that take part.
        is_wait: Whether its time counts as communication.
    """

    def __init__(
        self, action: str, subject: str, group: dist.ProcessGroup, is_wait: bool = True
    ) -> None:
        self._timer = WaitTimer.running if is_wait else None
        self._action, self._subject, self._group = action, subject, group
        self._label: torch.profiler.record_function | None = None

    def __enter__(self) -> None:
        if logger.isEnabledFor(logging.DEBUG) and self._group.size() > 1:
            own, others = self._ranks()
            logger.debug("rank %d: %s %s, with %s", own, self._action, self._subject, others)
        if is_profiling():
            label = f"sharded2d::{self._action} {self._subject}"
            self._label = torch.profiler.record_function(label).__enter__()
        if self._timer is not None:
            self._timer.begin()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._timer is not None:
            self._timer.end()
        if self._label is not None:
            self._label.__exit__(kind, error, trace)
        if error is not None and is_lost_connection(error) and not hasattr(error, "awaited"):
            own, others = self._ranks()
            awaited = f"Rank {own} was waiting for {others} to {self._action} {self._subject}."
            error.args = (f"{awaited} {error}",)
            if self._action == "reach":
                error.add_note(
                    "If the others have ended, this code ran on some ranks alone. Saving a "
                    "checkpoint, calling a split model and writing to weights, as merging an "
                    "adapter does, must run on all ranks."
                )
            vars(error)["awaited"] = awaited  # The innermost context knows most.

    def _ranks(self) -> tuple[int, str]:
        """This rank's number, and the names of the group's other ranks."""
        if dist.is_initialized():
            own, ranks = dist.get_rank(), dist.get_process_group_ranks(self._group)
        else:  # `plan` runs its ranks as threads.
            own, ranks = self._group.rank(), list(range(self._group.size()))
        return own, name_ranks([rank for rank in ranks if rank != own])
