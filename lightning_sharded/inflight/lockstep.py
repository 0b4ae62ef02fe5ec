"""Data-parallel ranks name each collective before they start it, so that none clash."""

import zlib
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

from lightning_sharded.mesh import Axis
from lightning_sharded.ranks import describe_by_rank, extremes, gather_objects

T = TypeVar("T")
_SUBJECT_BITS, _DETAIL_BITS = 24, 32
_LAST_SUBJECT = 2**_SUBJECT_BITS - 1


class Need(IntEnum):
    """What a rank can ask of the others. The lowest goes first, so that laggards catch up."""

    READ = 0
    GATHER = 1
    GATHER_FOR_BACKWARD = 2
    REDUCE = 3
    SYNC_IN_STEP = 4  # a rank with no evaluation step left takes part with nothing
    MEET = 5


class RanksDiverged(RuntimeError):
    """The ranks wait for different things, and none can do what another waits for."""


def _refuse(need: Need, subject: int) -> None:
    raise RanksDiverged(f"Another rank asked for {need.name} {subject}, which this one lacks.")


class Lockstep:
    """A rank that waits here serves the others, so it may skip layers or stop early."""

    def __init__(self, axis: Axis, peers: Axis | None = None) -> None:
        self._axis = axis
        # Tensor-parallel peers cannot serve each other. Between steps they check that all came.
        self._peers = Lockstep(peers) if peers else None
        self.in_step = False
        self.serve: Callable[[Need, int], None] = _refuse

    def ask(self, need: Need, subject: int, detail: int = 0) -> bool:
        """Return when every rank is about to do this. True if all asked with the same detail."""
        if self._axis.size == 1:
            return True
        own = _encode(need, subject, detail)
        while True:
            first, last = extremes(own, self._axis.control)
            if first >> _DETAIL_BITS == own >> _DETAIL_BITS:
                return first == last
            wanted, wanted_subject = _decode(first)
            if wanted is Need.SYNC_IN_STEP:
                self.exchange(None, None)
            else:
                self.serve(wanted, wanted_subject)

    def meet(self, place: str, with_peers: bool = True) -> None:
        """Wait for all ranks to reach `place`. If one reaches another, all raise."""
        if with_peers:
            self.meet_peers(place)
        if not self.ask(Need.MEET, 0, zlib.crc32(place.encode())):
            self.exchange(place, None)

    def meet_peers(self, place: str, even_in_step: bool = False) -> None:
        if self._peers is not None and (even_in_step or not self.in_step):
            self._peers.meet(place)

    def peers_agree(self, place: str, value: int) -> bool:
        if self._peers is None or self._peers.ask(Need.MEET, 0, zlib.crc32(place.encode(), value)):
            return True
        self._peers.exchange(place, None)
        return False

    def exchange(self, place: str | None, value: T | None) -> list[T]:
        """Follows an `ask` that gave False. Returns the values of the ranks that are at `place`."""
        places, values = zip(*gather_objects((place, value), self._axis.control), strict=True)
        if len(set(places) - {None}) > 1:
            where = describe_by_rank([p or "done" for p in places], self._axis.global_ranks)
            raise RanksDiverged(
                f"The ranks are out of step ({where}). Every rank must have the same number of "
                "training batches, and make the same calls to backward, to optimizers and to "
                "anything that syncs. Code under `is_global_zero` must not call a split model or "
                "read sharded tensors: do that on all ranks, and log on rank 0."
            )
        return [value for value in values if value is not None]


def _runs_in_reverse(need: Need) -> bool:
    return need in (Need.GATHER_FOR_BACKWARD, Need.REDUCE)


def _encode(need: Need, subject: int, detail: int) -> int:
    position = _LAST_SUBJECT - subject if _runs_in_reverse(need) else subject
    return (need << _SUBJECT_BITS | position) << _DETAIL_BITS | detail


def _decode(key: int) -> tuple[Need, int]:
    kind, position = divmod(key >> _DETAIL_BITS, 2**_SUBJECT_BITS)
    return Need(kind), _LAST_SUBJECT - position if _runs_in_reverse(Need(kind)) else position
