"""Naming the rank that the others wait for, and the one whose loss first was not finite."""

import logging
import socket
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.runtime.sharded_model import ShardedModel

log = logging.getLogger(__name__)
NOTABLE_DELAY = 0.1  # of the time, over the median rank's work


class Culprits:
    """For one fit."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, self._mesh = sharded, sharded.mesh
        self._named: set[int] = set()
        # On the device, so that no step waits for it: the first such step, and if it was ours.
        self._first_bad = torch.full((2,), -1, device=sharded.mesh.device)
        self._has_reported_loss = False

    def slowest_rank(self, elapsed: float, waited: float) -> int:
        """Return the rank that has waited least, and name it if that matters. A collective."""
        own = elapsed - waited, elapsed, socket.gethostname()
        self._sharded.lockstep.barrier(Label.THROUGHPUT)
        busy, spans, hosts = zip(*gather_objects(own, self._mesh.world.control), strict=True)
        rank = busy.index(max(busy))
        delay = (busy[rank] - sorted(busy)[(len(busy) - 1) // 2]) / spans[rank]
        if delay > NOTABLE_DELAY and rank not in self._named:
            self._named.add(rank)
            rank_zero_info(
                f"Rank {rank}, on {hosts[rank]}, is the slowest. It costs the others {delay:.0%} "
                "of their time."
            )
        return rank

    def note_loss(self, outputs: Any, step: int) -> None:
        """Note a batch's loss. That of a rank with no items may be NaN, and does no harm."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        own, whole = self._sharded.batch.latest_loss or (loss, loss)
        if isinstance(whole, Tensor):
            first, device = self._first_bad, self._first_bad.device
            is_ours = ~own.isfinite().all() if own is not None else torch.zeros((), device=device)
            found = torch.stack([first.new_full((), step), is_ours.to(first)])
            is_first = (first[0] < 0) & ~whole.isfinite().all().to(device)
            self._first_bad = torch.where(is_first, found, first)

    def report_loss(self) -> None:
        """Say so once, if this rank's loss was the first that was not finite. It sends nothing."""
        step, is_ours = self._first_bad.tolist()
        if is_ours == 1 and self._mesh.same_batch.rank == 0 and not self._has_reported_loss:
            self._has_reported_loss = True
            log.warning(
                f"The loss was first not finite at global_step {step}, on rank "
                f"{self._mesh.world.rank} ({socket.gethostname()})."
            )
