"""Reading a sharded tensor, whether all ranks ask for it or only some.

A read cannot be a plain collective, since the user may have put it under `if is_global_zero`. The
other ranks may then be anywhere: at a barrier, in a loader, or past the end of their script.

Note [A read on one rank]

1. The reader starts a numbered *round*. That is an exchange over the world's control group, in
   which each rank gives its state, the key of the tensor that it wants, and how many collectives
   it has started on each group.
2. If all ranks run the same line, their main threads all come to that round, and gather with the
   device's collectives. That is the usual case, and no thread has anything to do.
3. If the round is not over within milliseconds, the reader calls on all ranks over the side
   channel. There the listening thread waits for its own main thread to come. It stands in for it
   once that has reached a barrier which the reader has not, or has ended, or is overdue.
4. The thread first makes sure that its rank has made every write that the reader has (`progress`).
   It cannot have made a later one, since a write starts with a barrier, which the reader has yet
   to reach. So all shards are of one moment.
5. If each main thread is reading or waits at a barrier, and their counts agree, the device's
   collectives are free, and the gather uses them. `Lockstep.pause` holds a waiting main thread
   back meanwhile. Otherwise a collective may be queued that waits for the reader. Each shard then
   goes to the host on a stream of its own, and to the reader over gloo.

Ranks may want different tensors in one round. The lowest key is served, and the others ask again.
A gradient whose reduction was postponed has a key too, and "reading" it finishes that reduction.
"""

import contextlib
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.agreement import minimum
from lightning_sharded.comm.collectives import sum_by_sends
from lightning_sharded.comm.ending import has_ended
from lightning_sharded.comm.layout import REPLICAS_OF, Role
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.lockstep.side_channel import SideChannel, Topic
from lightning_sharded.comm.mesh import Axis, Mesh
from lightning_sharded.comm.upstream import collectives_started
from lightning_sharded.tensors.sharding import Sharding

# In seconds. A late rank is worth waiting for as long as the way through the host would take.
FIRST_CALL, FIRST_CALL_PER_RANK = 0.005, 0.0002
LEAST_PATIENCE, HOST_BYTES_PER_SECOND = 0.05, 2e8
# A write through `to_local()` has no barrier before it, and a late rank may yet have to make it.
PATIENCE_IF_EXPOSED = 10.0
_POLL = 0.001
# torch deals streams from a pool of 32 for each priority. NCCL has 0 or -3, and FSDP2 has -1.
_OWN_PRIORITY = -2
POSITION_BITS = 20  # of a key. The others are alike for tensors that were published together.
_WRITES_PER_BARRIER = 8  # at most
_UNKNOWN = torch.iinfo(torch.long).max


class Published(NamedTuple):
    """This rank's part of a tensor that the others can ask for."""

    local: Tensor
    sharding: Sharding


Mean = Callable[[Tensor, Axis], Tensor]
"""Returns the mean of a tensor over an axis, and may overwrite its argument."""


class DeferredGradReduction(NamedTuple):
    """A mean over the ranks that none has needed yet. If one does, all finish it."""

    finish: Callable[[Mean], None]
    size: int  # in bytes


class _State(IntEnum):
    ELSEWHERE = 0  # The main thread may be doing anything.
    PAUSED = 1  # It waits at a barrier, and starts no collective until the round is over.
    READING = 2
    NORM = 3  # as READING, but a norm of each part will do
    WITHOUT_MODEL = 4


class _Request(NamedTuple):
    state: int
    key: int
    norms: int  # a checksum of which are wanted
    started: list[int]  # collectives, on each group of `_groups_to_count`


class Reads:
    """One model's rounds. `progress` counts the writes that all ranks make together."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep, channel: SideChannel) -> None:
        self.published: dict[int, Published] = {}
        self.deferred: dict[int, DeferredGradReduction] = {}
        self.progress = 0
        self._mesh, self._lockstep, self._channel = mesh, weakref.ref(lockstep), channel
        self._counted = _groups_to_count(mesh)
        self._tag = mesh.new_tag()
        self._lock = lockstep.pause  # Its holder takes part in a round.
        self._rounds = self._own_reads = self._collectives_of_thread = 0
        self._gave_up_at: tuple[int, ...] = ()
        self._device_module: Any = torch.get_device_module(mesh.device)
        self._written: Any = None  # the device's event for the latest write
        channel.subscribe(Topic.READ, self._answer_for_main_thread)

    def note_barrier(self) -> None:
        """Note that a barrier is over, after which the ranks' counts agree even after an error."""
        self.progress += _WRITES_PER_BARRIER - self.progress % _WRITES_PER_BARRIER

    def note_write(self) -> None:
        """Call it once this rank's part of a write is queued on the device."""
        self._record_write()
        self.progress += 1

    def _record_write(self) -> None:
        written = self._device_module.Event()
        written.record()
        self._written = written

    def read(self, key: int, is_exposed: bool, norms: object = None) -> Tensor | None:
        """Return the whole tensor, or None if all ranks are here for the same `norms`."""
        self._own_reads += 1
        state = _State.READING if norms is None else _State.NORM
        wanted = zlib.crc32(repr(norms).encode())
        while True:
            with self._lock, _explaining_a_lost_rank():
                with self._calling_if_late(key, is_exposed):
                    requests = self._exchange(state, key, wanted)
                if all(r[:3] == (_State.NORM, key, wanted) for r in requests):
                    if self._can_use_device(requests):
                        return None
                if (whole := self._serve(requests)) is not None:
                    return whole

    def finish(self, key: int) -> None:
        """Have all ranks finish the mean of this key, unless they have."""
        self._own_reads += 1
        with _explaining_a_lost_rank():
            while True:
                with self._lock:
                    if key not in self.deferred:
                        return
                    with self._calling_if_late(key, is_exposed=False):
                        requests = self._exchange(_State.READING, key)
                    self._serve(requests)

    def _finish_through_host(self, deferred: DeferredGradReduction) -> None:
        def mean(tensor: Tensor, axis: Axis) -> Tensor:
            total = tensor.cpu().contiguous()
            if total.numel():
                sum_by_sends(total, axis.global_ranks, self._mesh.world.control, self._tag)
            return total.div_(axis.size).to(tensor.device)

        with self._on_own_stream():
            deferred.finish(mean)
            done = self._device_module.Event()
            done.record()
            done.synchronize()

    @contextlib.contextmanager
    def _calling_if_late(self, key: int, is_exposed: bool) -> Iterator[None]:
        lockstep = self._lockstep()
        assert lockstep is not None and lockstep.peers is not None
        where = self._rounds, self.progress, lockstep.rounds, lockstep.peers.rounds
        delay = FIRST_CALL + FIRST_CALL_PER_RANK * self._mesh.world.size
        call = threading.Timer(delay, self._channel.send, (Topic.READ, key, is_exposed, *where))
        call.name, call.daemon = "sharded2d-call", True
        call.start()
        try:
            yield
        finally:
            call.cancel()

    def _exchange(self, state: _State, key: int, norms: int = 0) -> list[_Request]:
        mesh = self._mesh
        own = [state, key, norms, *map(collectives_started, self._counted)]
        table = torch.full((mesh.world.size, len(own)), _UNKNOWN, device="cpu")
        table[mesh.world.rank] = torch.tensor(own, device="cpu")
        self._rounds += 1
        rows = minimum(table, mesh.world.control, self._tag).tolist()
        return [_Request(row[0], row[1], row[2], row[3:]) for row in rows]

    def _serve(self, requests: list[_Request]) -> Tensor | None:
        """The lowest key goes first, so that a rank that lags in a loop catches up."""
        if any(request.state == _State.WITHOUT_MODEL for request in requests):
            if requests[self._mesh.world.rank].key == _UNKNOWN:
                return None
            raise RuntimeError(
                "Another rank has deleted its part of this model. Keep the model on all ranks "
                "until each has read its weights."
            )
        key = min(request.key for request in requests)
        if key in self.deferred:
            if self._can_use_device(requests):
                self.deferred[key].finish(mean_on_device)
                self._record_write()
            else:
                self._finish_through_host(self.deferred[key])
            del self.deferred[key]  # Only now may the main thread use the result.
            return None
        readers = [rank for rank, request in enumerate(requests) if request.key == key]
        local, sharding = self.published[key]
        if self._can_use_device(requests):
            whole: Tensor | None = sharding.gather(local, self._mesh)
        else:
            whole = self._through_host(local, sharding, readers)
        return whole if self._mesh.world.rank in readers else None

    def _can_use_device(self, requests: list[_Request]) -> bool:
        if any(request.state == _State.ELSEWHERE for request in requests):
            return False
        return all(
            len({requests[rank].started[column] for rank in group}) == 1
            for column, groups in enumerate(self._counted.values())
            for group in groups
        )

    def _through_host(self, local: Tensor, sharding: Sharding, readers: list[int]) -> Tensor | None:
        group, own = self._mesh.world.control, self._mesh.world.rank
        parts = {own: self._host_copy(local)}
        transfers: list[Any] = []
        for reader in readers:
            if reader != own and own in sharding.at(reader).holders() and local.numel():
                transfers.append(dist.isend(_bytes(parts[own]), reader, group, self._tag))
        for holder in sharding.holders() if own in readers else ():
            if holder != own:
                parts[holder] = parts[own].new_empty(sharding.at(holder).local_shape)
                if parts[holder].numel():
                    transfers.append(dist.irecv(_bytes(parts[holder]), holder, group, self._tag))
        for transfer in transfers:
            transfer.wait()
        if own not in readers:
            return None
        whole = parts[own].new_empty(sharding.shape)
        for holder, part in parts.items():
            for piece in sharding.at(holder).pieces(part):
                whole[piece.box] = piece.values
        return whole

    def _host_copy(self, local: Tensor) -> Tensor:
        with self._on_own_stream():
            return local.cpu().contiguous()

    def _on_own_stream(self) -> Any:
        """The main stream may be held up by a collective with the reader."""
        stream = self._device_module.Stream(priority=_OWN_PRIORITY)
        if self._written is not None:
            stream.wait_event(self._written)
        return self._device_module.stream(stream)

    def _answer_for_main_thread(
        self, reader: int, key: int, is_exposed: int, round_: int, *where: int
    ) -> None:
        """On the side channel's thread: take part in the round, unless the main thread does."""
        patience = LEAST_PATIENCE
        if is_exposed:
            patience = PATIENCE_IF_EXPOSED
        elif (wanted := self.published.get(key)) is not None:
            size = wanted.sharding.shape.numel() * wanted.local.dtype.itemsize
            patience += size / HOST_BYTES_PER_SECOND
        elif (deferred := self.deferred.get(key)) is not None:
            patience += deferred.size * self._mesh.gradient_average.size / HOST_BYTES_PER_SECOND
        deadline = time.monotonic() + patience
        while self._rounds == round_:
            if self._lock.acquire(timeout=_POLL):
                try:
                    if self._rounds == round_:
                        self._take_part_if_gone(reader, deadline, *where)
                finally:
                    self._lock.release()
                if self._rounds == round_:
                    time.sleep(_POLL)

    def _take_part_if_gone(
        self, reader: int, deadline: float, progress: int, rounds: int, peer_rounds: int
    ) -> None:
        lockstep, mesh = self._lockstep(), self._mesh
        state = _State.WITHOUT_MODEL
        if lockstep is not None and (peers := lockstep.peers) is not None:
            if self.progress < progress:
                return
            is_peer = reader in mesh.same_batch.global_ranks
            has_passed = lockstep.rounds > rounds or (is_peer and peers.rounds > peer_rounds)
            is_waiting = lockstep.is_waiting or peers.is_waiting
            position = (self.progress, self._own_reads, lockstep.rounds, peers.rounds, is_waiting)
            # Where the main thread has not moved since the last read, it is not waited for again.
            has_not_moved = (*position, self._collectives_of_main_thread()) == self._gave_up_at
            is_overdue = has_ended.is_set() or time.monotonic() > deadline
            if not (has_passed or has_not_moved or is_overdue):
                return
            self._gave_up_at = (*position, self._collectives_of_main_thread())
            state = _State.PAUSED if is_waiting else _State.ELSEWHERE
        self._device_module.set_device(mesh.device)
        before = self._collectives_of_main_thread()
        self._serve(self._exchange(state, _UNKNOWN))
        if state is _State.PAUSED:
            self._collectives_of_thread += self._collectives_of_main_thread() - before

    def _collectives_of_main_thread(self) -> int:
        started = sum(collectives_started(axis.group) for axis in self._mesh.axes)
        return started - self._collectives_of_thread


def _groups_to_count(mesh: Mesh) -> dict[dist.ProcessGroup, list[list[int]]]:
    """Those on which a rank may get ahead of a reader, each with the ranks of all like it.

    NCCL only queues such a collective. It waits there for the reader, and holds up all later ones.
    """
    roles = [*REPLICAS_OF, Role.TENSOR_PARALLEL, Role.DISTINCT_BATCHES, Role.SAME_BATCH]
    if mesh.context_parallel is not None:
        roles.append(Role.CONTEXT_PARALLEL)
    groups = {mesh.axis(role).group: mesh.layout.groups(role) for role in roles}
    return groups | {mesh.world.group: [list(range(mesh.world.size))]}


def mean_on_device(tensor: Tensor, axis: Axis) -> Tensor:
    """A `Mean` by the device's own collective."""
    total = tensor.contiguous()
    if axis.size > 1 and total.numel():
        dist.all_reduce(total, group=axis.group)
    return total.div_(axis.size)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


@contextlib.contextmanager
def _explaining_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            "This rank was reading a sharded tensor, which needs the other ranks' parts. If those "
            "ranks had ended, call trainer.strategy.barrier() on all ranks after this code."
        )
        raise
