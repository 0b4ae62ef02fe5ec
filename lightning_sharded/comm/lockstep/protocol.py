"""Data-parallel ranks name each collective before they start it, so that none clash."""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Any, TypeVar

from lightning_sharded.comm.agreement import describe_by_rank, extremes, gather_objects
from lightning_sharded.comm.lockstep.schedule import Script
from lightning_sharded.comm.mesh import Axis
from lightning_sharded.comm.upstream import collectives_started

T = TypeVar("T")
_SUBJECT_BITS, _DETAIL_BITS = 24, 32
_LAST_SUBJECT = 2**_SUBJECT_BITS - 1


class Need(IntEnum):
    """What a rank can ask of the others. The lowest goes first, so that laggards catch up."""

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
        self.peers = Lockstep(peers) if peers else None
        self.in_step = False
        # Other threads look at these, to tell where the main one is.
        self.rounds = self.collectives_at_last_round = 0
        self.is_waiting = False
        # A thread that holds this lock keeps the main one from leaving a wait.
        self.pause: threading.Lock = self.peers.pause if self.peers else threading.Lock()
        self.serve: Callable[[Need, int], None] = _refuse
        # Takes part in a scripted reduction with zeros. It gets the subject and the note.
        self.stand_in: Callable[[int, Any], None] = lambda subject, _: _refuse(Need.REDUCE, subject)
        self._scripts: defaultdict[Hashable, Script] = defaultdict(Script)
        self._script: Script | None = None
        self._scripted: tuple[Need, ...] = ()

    def ask(self, need: Need, subject: int, detail: int = 0, note: Any = None) -> bool:
        """Return when every rank is sure to do this. True if all asked with the same detail.

        `note` is what `stand_in` needs, to take part in the same reduction another time.
        """
        if self._axis.size == 1:
            return True
        own = _encode(need, subject, detail)
        if self._follow_script(own):
            return True
        while True:
            first, last = self._round(own)
            if self._script is not None and first == last and need in self._scripted:
                self._script.record((own, note))
            else:
                self._script = None
            if first >> _DETAIL_BITS == own >> _DETAIL_BITS:
                return first == last
            wanted, wanted_subject = _decode(first)
            if wanted is Need.SYNC_IN_STEP:
                self.exchange(None, None)
            else:
                self.serve(wanted, wanted_subject)

    def _round(self, own: int) -> tuple[int, int]:
        self.rounds += 1
        self.is_waiting = True
        try:
            return extremes(own, self._axis.control)
        finally:
            with self.pause:
                self.collectives_at_last_round = collectives_started(self._axis.group)
                self.is_waiting = False

    def _follow_script(self, own: int) -> bool:
        """The others do not wait to hear from this rank, so to leave a script it plays the rest."""
        script = self._script
        if script is None or not script.to_come:
            return False
        if script.to_come[-1][0] == own:
            script.record(script.to_come.pop())
            return True
        rest = script.to_come
        self.leave_script()
        for request, note in reversed(rest):
            need, subject = _decode(request)
            if need is Need.REDUCE:
                self.stand_in(subject, note)
            else:
                self.serve(need, subject)
        return False

    def leave_script(self) -> None:
        if self._script is not None:
            self._script.spoil()
        self._script = None

    def meet(self, place: str, with_peers: bool = True, value: int = 0) -> bool:
        """Wait for all ranks to reach `place`. If one reaches another, all raise.

        Returns whether all brought the same value.
        """
        if with_peers:
            self.meet_peers(place)
        agreed = self.ask(Need.MEET, 0, zlib.crc32(place.encode(), value))
        if not agreed:
            self.exchange(place, None)
        return agreed

    def meet_all(self, place: str, value: int = 0) -> bool:
        """As `meet`, for the whole mesh, also in a step. All ranks get the same answer."""
        peers_agreed = self.peers_agree(place, value)
        # The flag tells the ranks of other tensor-parallel groups that these peers disagree.
        flagged = zlib.crc32(bytes([peers_agreed]), value)
        agreed = self.meet(place, with_peers=False, value=flagged)
        return agreed and peers_agreed

    def begin_pass(
        self, kind: Hashable, meet: Callable[[int], bool], reduces: bool = False
    ) -> None:
        """Meet, and agree at once on the traffic up to the next meeting, if it has been steady.

        `meet` takes a value, and returns whether all ranks brought the same.
        """
        self.finish_script()
        script = self._scripts[kind]
        script.begin(meet(script.fingerprint()))
        # Only a backward pass may reduce ahead of time: a forward one may still clear gradients.
        self._scripted = (Need.GATHER, Need.GATHER_FOR_BACKWARD, *[Need.REDUCE] * reduces)
        self._script = script

    def finish_script(self) -> None:
        self._follow_script(-1)

    def meet_peers(self, place: str, even_in_step: bool = False) -> None:
        if self.peers is not None and (even_in_step or not self.in_step):
            self.peers.meet(place)

    def peers_agree(self, place: str, value: int) -> bool:
        if self.peers is None or self.peers.ask(Need.MEET, 0, zlib.crc32(place.encode(), value)):
            return True
        self.peers.exchange(place, None)
        return False

    def any_rank(self, place: str, flag: bool) -> bool:
        """As `meet`. Returns whether any rank of the whole mesh brought a true flag."""
        flag = not self.peers_agree(place, flag) or flag
        return not self.meet(place, with_peers=False, value=flag) or flag

    def exchange(self, place: str | None, value: T | None) -> list[T]:
        """Follows an `ask` that gave False. Returns the values of the ranks that are at `place`."""
        places, values = zip(*gather_objects((place, value), self._axis.control), strict=True)
        if len(set(places) - {None}) > 1:
            where = describe_by_rank([p or "done" for p in places], self._axis.global_ranks)
            raise RanksDiverged(
                f"The ranks are out of step ({where}). Every rank must have the same number of "
                "training batches, and make the same calls to backward, to optimizers and to "
                "anything that syncs. Code under `is_global_zero` must not call a split model or "
                "write to sharded tensors: do that on all ranks, and log on rank 0."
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
