"""Turning a deadlock among tensor-parallel peers into an error on every rank.

Peers do not agree on their collectives first, since that would double the round trips. So if one
starts a collective alone, it waits in that while another waits for it at a barrier.
"""

import threading
import time
import weakref

from lightning_sharded.comm.agreement import close_groups
from lightning_sharded.comm.ending import has_ended
from lightning_sharded.comm.layout import REPLICAS_OF
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.lockstep.side_channel import SideChannel, Topic
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.upstream import collectives_started

CHECK_EVERY = 1.0  # seconds
# A waiting rank's thread takes part in its peers' reads, so a count that it sent may be stale.
TIME_TO_CONFIRM = 0.9
TIME_TO_HEAR = 0.5  # for all ranks to get the news, before any of them closes its groups


class Watchdog:
    """A rank that has waited long at a barrier tells its peers, who can see if it is a deadlock."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep, channel: SideChannel) -> None:
        assert lockstep.peers is not None
        self._mesh, self._peers, self._channel = mesh, weakref.ref(lockstep.peers), channel
        self._lockstep = weakref.ref(lockstep)
        self._diagnosis: str | None = None
        # By peer: the counts that look like a deadlock, and since when.
        self._suspected: dict[int, tuple[tuple[int, ...], float]] = {}
        channel.subscribe(Topic.WAITING, self._on_waiting)
        channel.subscribe(Topic.DEADLOCK, self._on_deadlock)
        if mesh.same_batch.size > 1:
            threading.Thread(target=self._watch, name="sharded2d-watchdog", daemon=True).start()

    def explain(self, error: BaseException) -> None:
        """Give the cause to an error that only says that a connection was closed."""
        if self._diagnosis is not None and isinstance(error, RuntimeError):
            error.args = (self._diagnosis,)

    def _collectives_since_barrier(self, peers: Lockstep) -> int:
        return self._mesh.same_batch.count_collectives() - peers.collectives_at_last_round

    def _steps_with_weights(self) -> int:
        """The rounds and gathers so far. Context-parallel ranks need each other for those."""
        lockstep = self._lockstep()
        rounds = 0 if lockstep is None else lockstep.rounds
        groups = {self._mesh.axis(role).group for role in REPLICAS_OF}
        return rounds + sum(map(collectives_started, groups))

    def _watch(self) -> None:
        last_seen = -1
        while (peers := self._peers()) is not None and self._diagnosis is None:
            if peers.is_waiting and peers.rounds == last_seen:
                counts = self._collectives_since_barrier(peers), self._steps_with_weights()
                self._channel.send(
                    Topic.WAITING, last_seen, *counts, to=self._mesh.same_batch.global_ranks
                )
            last_seen = peers.rounds
            del peers  # or this thread would keep the model alive
            if has_ended.wait(CHECK_EVERY):
                return

    def _on_waiting(self, sender: int, round_: int, collectives: int, steps: int) -> None:
        peers, context = self._peers(), self._mesh.context_parallel
        if peers is None or self._diagnosis is not None:
            return
        started = self._collectives_since_barrier(peers)
        shards_with_it = context is not None and sender in context.global_ranks
        steps_ahead = self._steps_with_weights() - steps if shards_with_it else 0
        is_ahead = started > collectives or steps_ahead > 0
        if peers.rounds != round_ - 1 or peers.is_waiting or not is_ahead:
            return
        counts, now = (round_, collectives, started, steps_ahead), time.monotonic()
        earlier_counts, since = self._suspected.get(sender, ((), now))
        if earlier_counts != counts:
            self._suspected[sender] = counts, now
        elif now - since >= TIME_TO_CONFIRM:
            own = self._mesh.world.rank
            self._diagnosis = _diagnosis(own, sender)
            self._channel.send(Topic.DEADLOCK, sender)
            self._on_deadlock(own, sender)

    def _on_deadlock(self, in_collective: int, at_barrier: int) -> None:
        self._diagnosis = _diagnosis(in_collective, at_barrier)
        closing = threading.Timer(TIME_TO_HEAR, self._close_groups)
        closing.daemon = True
        closing.start()

    def _close_groups(self) -> None:
        close_groups(group for axis in self._mesh.axes for group in (axis.group, axis.control))


def _diagnosis(in_collective: int, at_barrier: int) -> str:
    return (
        f"The ranks are out of step: rank {in_collective} is computing a split layer, while its "
        f"peer, rank {at_barrier}, waits for it elsewhere. In a step, code under "
        "`is_global_zero` must not call a split model, or use the activations inside a split "
        'block. Do that on all ranks and log on rank 0, or set the block to "replicate" in '
        "tp_plan. With context_parallel_size above 1, hidden states and logits are split too."
    )
