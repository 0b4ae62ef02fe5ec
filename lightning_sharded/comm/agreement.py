"""Ranks decide together: an error on one becomes the same error on all."""

import contextlib
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_sharded.comm.lockstep.gate import before_direct_sends

T = TypeVar("T")
_UNUSED_TAG = 0x2D2C
exchanges_started = Counter[dist.ProcessGroup]()
"""The collectives of this module. gloo's own count has sends too, so it differs between ranks."""


def gather_objects(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """Return every rank's value, in rank order.

    A group of None is this process alone. A collective.
    """
    if group is None or group.size() == 1:
        return [value]
    values: list[Any] = [None] * group.size()
    exchanges_started[group] += 1
    dist.all_gather_object(values, value, group=group)
    return values


def send_object(value: object, rank: int, group: dist.ProcessGroup) -> None:
    """Send a value to this rank of the group, which must call `receive_object`."""
    dist.send_object_list([value], group=group, group_dst=rank)


def receive_object(rank: int, group: dist.ProcessGroup) -> Any:
    """Return the value that this rank of the group sends."""
    values = [None]
    dist.recv_object_list(values, group=group, group_src=rank)
    return values[0]


def gather_to_first(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """Return every rank's value on the first rank, and nothing on the others. A collective."""
    if group is None or group.size() == 1:
        return [value]
    values: list[Any] | None = [None] * group.size() if group.rank() == 0 else None
    exchanges_started[group] += 1
    dist.gather_object(value, values, group=group, group_dst=0)
    return values or []


def scatter_from_first(values: list[T] | None, group: dist.ProcessGroup | None) -> T:
    """Return this rank's item of the first rank's list. A collective."""
    own: list[Any] = [values and values[0]]
    if group is not None and group.size() > 1:
        exchanges_started[group] += 1
        dist.scatter_object_list(own, values, group=group, group_src=0)
    value: T = own[0]
    return value


def value_of_rank(value: T, rank: int, group: dist.ProcessGroup | None) -> T:
    """Return that rank's value on every rank. A collective."""
    values = [value]
    if group is not None and group.size() > 1:
        exchanges_started[group] += 1
        dist.broadcast_object_list(values, group=group, group_src=rank)
    return values[0]


def first_rank_where(condition: bool, group: dist.ProcessGroup | None) -> int | None:
    """Return the lowest rank of a gloo group on which it holds, or None. A collective."""
    if group is None:
        return 0 if condition else None
    lowest, _ = extremes(group.rank() if condition else group.size(), group)
    return lowest if lowest < group.size() else None


def share_errors(work: Callable[[], T], group: dist.ProcessGroup | None) -> T:
    """Run `work`, which holds no collective, and raise the first rank's error on every rank."""
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:
        failure = error
    rank = first_rank_where(failure is not None, group)
    if rank is None:
        return result
    first = value_of_rank(_portable(failure), rank, group)
    assert first is not None
    if failure is not None and str(failure) == str(first):
        raise failure
    first.add_note(f"This error comes from rank {rank}.")
    raise first


def _portable(error: Exception | None) -> Exception | None:
    try:
        copy: Exception | None = pickle.loads(pickle.dumps(error))
    except Exception:  # An exception class with its own constructor often cannot be rebuilt.
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def extremes(value: int, group: dist.ProcessGroup) -> tuple[int, int]:
    """Return the lowest and the highest value of a gloo group. A collective."""
    return extremes_of_each([value], group)[0]


def extremes_of_each(values: Sequence[int], group: dist.ProcessGroup) -> list[tuple[int, int]]:
    """As `extremes`, for several values in one exchange."""
    own = torch.tensor([(value, -value) for value in values], device="cpu")
    return [(lowest, -negated_highest) for lowest, negated_highest in minimum(own, group).tolist()]


def sums_of_each(values: Sequence[int], group: dist.ProcessGroup) -> list[int]:
    """Return the sums over a gloo group, which wrap around as int64 does. A collective."""
    sums = torch.tensor(values, dtype=torch.int64, device="cpu")
    if values and group.size() > 1:
        exchanges_started[group] += 1
        dist.all_reduce(sums, group=group)
    return sums.tolist()


def minimum(own: torch.Tensor, group: dist.ProcessGroup, tag: int = 0) -> torch.Tensor:
    """The elementwise minimum over a gloo group, in log2(size) rounds of direct sends.

    gloo's all-reduce passes through a worker thread and around a ring, and this runs many times
    a step.
    """
    size, rank, distance = group.size(), group.rank(), 1
    if tag == 0:  # Other threads use other tags.
        before_direct_sends(group)
        exchanges_started[group] += 1
    known, heard = own, torch.empty_like(own)
    while distance < size:
        # The group's own methods, since the checks of `dist.isend` take longer than a send.
        receive = group.recv([heard], (rank - distance) % size, tag)
        send = group.send([known], (rank + distance) % size, tag)
        receive.wait()
        send.wait()
        known = torch.minimum(known, heard)
        distance *= 2
    return known


def close_group(group: dist.ProcessGroup) -> None:
    """Close a group, so that every wait on it raises."""
    if group.name() != "gloo":
        group.abort()
        return
    # gloo has no call for this, but a wait that times out closes all of a group's links.
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            never: Any = dist.irecv(torch.empty(1), None, group, _UNUSED_TAG, group_src=peer)
            never.wait(timedelta(milliseconds=1))


def close_groups(groups: Iterable[dist.ProcessGroup]) -> None:
    """Close all at once. NCCL's abort of one may wait for a kernel that is queued on another."""
    threads = [threading.Thread(target=close_group, args=[g], daemon=True) for g in set(groups)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def closing_if_a_rank_is_lost(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Surround a background thread's collectives, and close the group if a rank is lost.

    The thread's failure does not end the process, so other ranks would wait for it forever.
    """
    try:
        yield
    except RuntimeError as error:
        if group is not None and is_lost_connection(error):
            close_group(group)
        raise


def values_agree(value: int, group: dist.ProcessGroup) -> bool:
    """Whether all ranks of a gloo group have the same value. A collective."""
    return extremes(value, group) == (value, value)


def is_lost_connection(error: BaseException) -> bool:
    """Whether the error says that a wait for another rank timed out, or that the rank is gone."""
    is_from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return is_from_gloo or isinstance(error, dist.DistBackendError)
