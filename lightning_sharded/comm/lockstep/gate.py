"""Running code that may fail on one rank, so that no rank is left waiting in a collective.

NCCL cannot take a collective back. So under a `Gate`, a rank starts one only when all ranks of its
group have arrived at it, which they count in the store. A rank that leaves the code, for any
reason, writes "stop" for the next collective of each of its groups. Whoever arrives there raises
`Stopped`, and so leaves too. Each collective has then been started by all of its ranks or by none,
and the groups can be used again.

That costs a few round trips for each collective, so it is only for trials.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from lightning_sharded.comm.lockstep.upstream import before_each_collective, connect_to_store
from lightning_sharded.comm.upstream import groups_held


class Stopped(RuntimeError):
    """Another rank has failed, and will not start the collective that this one was about to."""


class Gate:
    """For one run of the code. `name` must be new, and the same on all ranks."""

    current: ClassVar["Gate | None"] = None

    def __init__(self, name: str, timeout: timedelta | None) -> None:
        # A connection of its own, since a wait would block other threads' use of the store.
        self._store = dist.PrefixStore(f"gate/{name}", connect_to_store())
        self._timeout = timeout or dist.default_pg_timeout
        self._names = {
            group: f"{group.group_name}/{min(dist.get_process_group_ranks(group))}"
            for group in groups_held()
            if group.size() > 1
        }
        self._passed = Counter[dist.ProcessGroup]()
        self.was_stopped = False

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Surround the code. All ranks must enter, with no collective in progress."""
        undo, Gate.current = before_each_collective(self._before_collective), self
        try:
            yield
        finally:
            Gate.current = None
            undo()
            for group in self._names:
                self._store.set(self._key(group), "stop")

    def _key(self, group: dist.ProcessGroup, back: int = 0) -> str:
        return f"{self._names[group]}/{self._passed[group] - back}"

    def _before_collective(self, group: dist.ProcessGroup, arguments: Any) -> None:
        # NCCL copies a list of tensors to one buffer. If that does not fit, it must show now.
        for value in arguments:
            if isinstance(value, list) and value and isinstance(value[0], list) and value[0]:
                size, device = sum(each.nbytes for each in value[0]), value[0][0].device
                torch.empty(size, dtype=torch.uint8, device=device)
        self.wait_for(group)

    def wait_for(self, group: dist.ProcessGroup) -> None:
        """Return when all of the group's ranks are here, or raise `Stopped`."""
        if group not in self._names:
            return
        store, key = self._store, self._key(group)
        if not self.was_stopped:
            if store.add(f"{key}/arrived", 1) == group.size():
                store.set(key, "go")
                for read_by_all in (f"{key}/arrived", self._key(group, back=1)):
                    store.delete_key(read_by_all)
            store.wait([key], self._timeout)
            self.was_stopped = store.get(key) == b"stop"
        if self.was_stopped:
            raise Stopped("Another rank has failed in this trial.")
        self._passed[group] += 1


def before_direct_sends(group: dist.ProcessGroup) -> None:
    """Call it before a collective that is made of sends and receives, which a `Gate` cannot see."""
    if Gate.current is not None:
        Gate.current.wait_for(group)
