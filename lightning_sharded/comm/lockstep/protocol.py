"""One rank's side of the lockstep protocol. The package's docstring describes it."""

import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from enum import Enum, IntEnum, auto
from typing import Any, Protocol, TypeVar

from lightning_sharded.comm.agreement import close_groups, extremes_of_each, gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.schedule import CachedSchedule
from lightning_sharded.comm.mesh import Axis
from lightning_sharded.comm.messages import describe_by_rank
from lightning_sharded.comm.observe import Observed

T = TypeVar("T")
_SUBJECT_BITS, _DETAIL_BITS = 24, 32
_LAST_SUBJECT = 2**_SUBJECT_BITS - 1
_END_OF_PASS = -1  # No schedule holds this request.


class Request(IntEnum):
    """What a rank can ask of the others. The lowest goes first, so that ranks behind catch up."""

    GATHER = 1
    GATHER_FOR_BACKWARD = 2
    REDUCE = 3
    SYNC_IN_STEP = 4  # A rank with no batch, or on another route, takes part with nothing.
    BEGIN_STEP = 5  # of evaluation. A rank with no step left does nothing.
    END_OF_LOADER = 6  # A rank that is elsewhere does nothing.
    COMPARE = 7  # A rank that is elsewhere takes part with nothing.
    BARRIER = 8


class Among(Enum):
    """The ranks of a barrier."""

    ALL = auto()
    DATA = auto()  # those that gather and reduce with this one
    PEERS = auto()  # those with this one's batch


class LockstepState(Enum):
    """How a rank handles its next request."""

    NEGOTIATING = auto()
    RECORDING = auto()
    REPLAYING = auto()


class RanksDiverged(RuntimeError):
    """The ranks wait for different things, and none can do what another waits for."""


class Server(Protocol):
    """Takes part in the collectives that only other ranks need. A subject is a unit's index."""

    def serve(self, request: Request, subject: int) -> None:
        """Take part in a gather or a reduction that has won a round."""

    def reduce_zeros(self, subject: int, note: Any) -> None:
        """Take part with zeros in a reduction of the cached schedule."""

    def name_of(self, subject: int) -> str:
        """Return the subject's name, for messages."""


class Lockstep:
    """Keeps a group of ranks in step. Unless a method says otherwise, all of them must call it.

    Args:
        axis: The ranks that gather and reduce together.
        peers: The ranks with this one's batch, with whom this rank only holds barriers.
        server: Needed for gathers and reductions. It is held weakly: a gradient leads to this
            object, and the garbage collector cannot see who holds a gradient.
    """

    def __init__(self, axis: Axis, peers: Axis | None = None, server: Server | None = None) -> None:
        self._axis = axis
        self._server: Any = weakref.proxy(server) if server else None
        self.peers = Lockstep(peers) if peers else None
        self.in_step = False
        # Each round compares this checksum, which so takes no round trip of its own.
        self.attachment, self.has_shared_attachment = 0, True
        # The same goes for this number, of which a barrier finds the lowest.
        self._offer = self.lowest_offer = 0
        self.barriers = 0
        # Other threads look at these, to tell where the main one is.
        self.rounds = self.collectives_at_last_round = 0
        self.is_waiting = False
        # A thread that holds this lock keeps the main one from leaving a wait.
        self.pause: threading.Lock = self.peers.pause if self.peers else threading.Lock()
        self._schedules: defaultdict[Hashable, CachedSchedule] = defaultdict(CachedSchedule)
        self._schedule: CachedSchedule | None = None  # of the pass in progress
        self._cacheable: tuple[Request, ...] = ()
        self._has_equal_counts = True  # of collectives, between the last two rounds

    @property
    def state(self) -> LockstepState:
        """How this rank will handle its next request."""
        if self._schedule is None:
            return LockstepState.NEGOTIATING
        return LockstepState.REPLAYING if self._schedule.to_come else LockstepState.RECORDING

    def offer(self, number: int) -> None:
        """Bring a number to the next barrier, after which `lowest_offer` is that of all ranks."""
        self._offer = self.lowest_offer = number

    def ask(
        self, request: Request, subject: int, detail: int = 0, note: Any = None, label: str = ""
    ) -> bool:
        """Return when every rank is sure to do this, and serve the others until then.

        Args:
            request: What this rank is about to start. Other ranks need not want the same.
            subject: The index of a unit, or of an evaluation loader.
            detail: A 32-bit checksum, such as that of the gradients that exist.
            note: What `Server.reduce_zeros` needs, to take part in the same reduction later.
            label: For messages, where the subject is no unit.

        Returns:
            Whether all ranks asked for the same, with the same detail.
        """
        if self._axis.size == 1:
            return True
        own = _encode(request, subject, detail)
        if self._replay(own):
            return True
        while True:
            with self._observed(request, subject, label):
                lowest, highest = self._round(own)
            if self._schedule is not None and lowest == highest and request in self._cacheable:
                self._schedule.record((own, note))
            else:
                self._schedule = None
            if lowest >> _DETAIL_BITS == own >> _DETAIL_BITS:
                return lowest == highest
            self._serve(*_decode(lowest))

    def _observed(self, request: Request, subject: int, label: str) -> Observed:
        if request >= Request.SYNC_IN_STEP:
            return Observed("reach", label, self._axis.control)
        action = "agree to reduce" if request is Request.REDUCE else "agree to gather"
        return Observed(action, self._server.name_of(subject), self._axis.control)

    def _round(self, own: int) -> tuple[int, int]:
        self.rounds += 1
        self.is_waiting = True
        try:
            started = self._axis.count_collectives() - self.collectives_at_last_round
            values = own, started, self.attachment, self._offer
            requests, counts, attached, offers = extremes_of_each(values, self._axis.control)
            self.lowest_offer = offers[0]
            self.has_shared_attachment = attached[0] == attached[1]
            self._has_equal_counts = counts[0] == counts[1]
            return requests
        finally:
            with self.pause:
                self.collectives_at_last_round = self._axis.count_collectives()
                self.is_waiting = False

    def _serve(self, request: Request, subject: int) -> None:
        if request is Request.SYNC_IN_STEP:
            self.exchange(None, None)
        elif request is Request.COMPARE:
            gather_objects((None, None), self._axis.control)
        elif request in (Request.BEGIN_STEP, Request.END_OF_LOADER):
            pass
        elif self._server is None:
            raise RanksDiverged(
                f"Another rank asked for {request.name} {subject}, which this one lacks."
            )
        else:
            self._server.serve(request, subject)

    def _replay(self, own: int) -> bool:
        """Whether the request is next in the cached schedule. If not, finish that first."""
        if self.state is not LockstepState.REPLAYING:
            return False
        assert self._schedule is not None
        to_come = self._schedule.to_come
        if to_come[-1][0] == own:
            self._schedule.record(to_come.pop())
            return True
        self.abandon_schedule()
        for encoded, note in reversed(to_come):
            request, subject = _decode(encoded)
            if request is Request.REDUCE:
                self._server.reduce_zeros(subject, note)
            else:
                self._serve(request, subject)
        return False

    def begin_pass(
        self, kind: Hashable, barrier: Callable[[int], bool], reduces: bool = False
    ) -> None:
        """Hold a barrier, and agree there on all requests up to the next, if they were steady.

        Args:
            kind: Passes of one kind share a cached schedule.
            barrier: Holds the barrier. It takes a value, and returns whether all ranks brought it.
            reduces: True for a backward pass. A forward one may still clear gradients.
        """
        self.finish_schedule()
        schedule = self._schedules[kind]
        schedule.begin(barrier(schedule.fingerprint()))
        self._cacheable = (Request.GATHER, Request.GATHER_FOR_BACKWARD)
        if reduces:
            self._cacheable += (Request.REDUCE,)
        self._schedule = schedule

    def finish_schedule(self) -> None:
        """Serve what is left of the cached schedule, which this rank will not ask for."""
        self._replay(_END_OF_PASS)

    def end_pass(self) -> None:
        """As `finish_schedule`, where other requests may follow before the next barrier."""
        self.finish_schedule()
        self._schedule = None

    def abandon_schedule(self) -> None:
        """Drop the cached schedule, as after an exception. It starts no collective."""
        if self._schedule is not None:
            self._schedule.invalidate()
        self._schedule = None

    def realign(self, world: Axis) -> None:
        """Count alike again, after an error has stopped the ranks at different places."""
        for each in (self, self.peers) if self.peers else (self,):
            each._schedules.clear()
            counts = extremes_of_each((each.rounds, each.barriers), world.control)
            each.rounds, each.barriers = (highest for _, highest in counts)
            each.collectives_at_last_round = each._axis.count_collectives()

    def barrier(self, label: str, value: int = 0, among: Among = Among.ALL) -> bool:
        """Wait for the other ranks to reach `label`, and serve their requests until then.

        Args:
            label: A `Label`, or other words for where this rank is.
            value: A 32-bit checksum of something that the ranks may have in common.
            among: The ranks that wait for each other.

        Returns:
            Whether they all brought the same value. They all get the same answer.

        Raises:
            RanksDiverged: On all of them, if one reaches another label.
        """
        if among is Among.DATA:
            return self._barrier_on_axis(label, value)
        peers_agreed = self.peers is None or self.peers._barrier_as_peers(label, value)
        if among is Among.PEERS:
            return peers_agreed
        # The flag tells the ranks of other tensor-parallel groups that these peers disagree.
        flagged = zlib.crc32(f"{peers_agreed} {value:d}".encode())
        return self._barrier_on_axis(label, flagged) and peers_agreed

    def _barrier_on_axis(self, label: str, value: int) -> bool:
        self.barriers += 1
        agreed = self.ask(Request.BARRIER, 0, zlib.crc32(label.encode(), value), label=label)
        if not agreed:
            self.exchange(label, None)
        return agreed

    def wait_for_peers(self, label: str, even_in_step: bool = False) -> None:
        """Hold a barrier among the peers. A step has begun with one, so it skips this as a rule."""
        if even_in_step or not self.in_step:
            self.barrier(label, among=Among.PEERS)

    def _barrier_as_peers(self, label: str, value: int) -> bool:
        agreed = self._barrier_on_axis(label, value)
        # gloo blocks in a collective that a peer lacks, and the watchdog finds that. NCCL goes on.
        if not self._has_equal_counts and self._axis.group.name() != "gloo":
            self._require_equal_counts()
        return agreed

    def _require_equal_counts(self) -> None:
        """Count again, since a thread may have taken part in a read while this rank waited."""
        if len(set(gather_objects(self.collectives_at_last_round, self._axis.control))) > 1:
            close_groups([self._axis.group, *self._axis.inner])
            raise RanksDiverged(
                f"The ranks are out of step: the tensor-parallel peers {self._axis.global_ranks} "
                "have not computed the same split layers. In a step, code under `is_global_zero` "
                "must not call a split model. Do that on all ranks, and log on rank 0."
            )

    def any_rank(self, label: str, flag: bool) -> bool:
        """Hold a barrier of the whole mesh, and return whether any rank brought a true flag."""
        return not self.barrier(label, flag) or flag

    def wait_for_loaders(self) -> None:
        """Serve the ranks that still have batches of a loader. Any rank may call it alone."""
        self.ask(Request.END_OF_LOADER, 0, label=Label.LOADER_END)

    def compare(self, label: str, value: T) -> list[T] | None:
        """Return all ranks' values, or None if the others do not come to this place.

        Any rank may call it alone. That is rank 0 as a rule, so the others wait for it to come.
        """
        detail = zlib.crc32(repr((label, value)).encode())
        while not self.ask(Request.COMPARE, 0, detail, label=label):
            labels, values = zip(*gather_objects((label, value), self._axis.control), strict=True)
            if set(labels) == {label}:
                return list(values)
            if labels[0] in (label, None):
                return None
        return [value] * self._axis.size

    def exchange(self, label: str | None, value: T | None) -> list[T]:
        """Return the values of the ranks that are at `label`. Call it when `ask` gave False.

        Raises:
            RanksDiverged: On all ranks, if they name different places.
        """
        labels, values = zip(*gather_objects((label, value), self._axis.control), strict=True)
        if len(set(labels) - {None}) > 1:
            where = describe_by_rank([p or "done" for p in labels], self._axis.global_ranks)
            raise RanksDiverged(
                f"The ranks are out of step ({where}). Every rank must make the same calls to "
                "backward, to optimizers and to anything that syncs. Code under `is_global_zero` "
                "must not call a split model or write to sharded tensors: do that on all ranks, "
                "and log on rank 0. If a random draw in a step decides on such a call, give it a "
                "generator of its own, or set seed_per_rank=False."
            )
        return [value for value in values if value is not None]


def _position(request: Request, subject: int) -> int:
    """The subject's place in the order of a pass. The function is its own inverse."""
    runs_in_reverse = request in (Request.GATHER_FOR_BACKWARD, Request.REDUCE)
    return _LAST_SUBJECT - subject if runs_in_reverse else subject


def _encode(request: Request, subject: int, detail: int) -> int:
    """One integer, which sorts by the request, then its position, then the detail."""
    return (request << _SUBJECT_BITS | _position(request, subject)) << _DETAIL_BITS | detail


def _decode(encoded: int) -> tuple[Request, int]:
    kind, position = divmod(encoded >> _DETAIL_BITS, 2**_SUBJECT_BITS)
    return Request(kind), _position(Request(kind), position)
