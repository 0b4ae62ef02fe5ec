"""A rank whose script has ended stays until all have, since the others may still read its shards.

`save_pretrained` on the last line of a script is such a read: rank 0 alone makes it. But the rank
may have failed, and Python does not tell an exit handler the status. So it leaves as soon as
another rank waits for it in a collective, which can never finish.

The helper threads end last. Python stops a daemon thread that returns from a call into torch while
the interpreter shuts down, and that aborts the process of a job that has succeeded.
"""

import atexit
import contextlib
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from functools import partial
from itertools import chain

import torch
import torch.distributed as dist

from lightning_sharded.comm.agreement import close_group, close_groups, exchanges_started, minimum
from lightning_sharded.comm.lockstep.side_channel import LISTENER, SideChannel, Topic
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.upstream import collectives_started, groups_held

log = logging.getLogger(__name__)
has_ended = threading.Event()
"""Set once this rank's own code is over, so that no write of its is still to come."""

CHECK_EVERY = 0.5  # seconds
TIME_FOR_A_THREAD_TO_END = 5.0
_TAG = 0x2D2B
_channels: dict[int, dict[Mesh, list[SideChannel]]] = {}  # by process, as a fork inherits this


def wait_for_readers_at_exit(mesh: Mesh, channel: SideChannel) -> None:
    """Have `wait_for_readers` cover this mesh, and run when Python exits."""
    channels = _channels.setdefault(os.getpid(), {})
    channels.setdefault(mesh, []).append(channel)
    mesh.before_reuse.callback(channels.pop, mesh, None)
    channel.subscribe(Topic.ENDED, partial(_on_end_of_another, mesh, channel))
    channel.subscribe(Topic.ABORT, lambda _: _abort())
    # Handlers run last first, and this one must come before those that destroy the groups.
    atexit.unregister(_unless_failed)
    atexit.register(_unless_failed)


def _unless_failed() -> None:
    if not hasattr(sys, "last_value"):  # Python sets it for an uncaught exception.
        wait_for_readers()


def wait_for_readers() -> None:
    """Serve reads until every rank has ended or one is gone. No collective may follow."""
    channels = _channels.get(os.getpid(), {})
    meshes = [mesh for mesh in channels if mesh.world.group is dist.group.WORLD]
    if not meshes or has_ended.is_set():
        return
    gc.disable()  # The model may be garbage by now.
    has_ended.set()
    # A rank that waits for this one in a collective must fail, as if this one had exited.
    for group in set(groups_held()) - {mesh.world.control for mesh in meshes}:
        if group.name() == "gloo":
            close_group(group)
    for mesh in meshes:
        for index, group in enumerate(_left_open(mesh)):
            ranks = dist.get_process_group_ranks(group)
            following = ranks[(group.rank() + 1) % len(ranks)]  # It tells the next if it ends too.
            channels[mesh][-1].send(Topic.ENDED, index, _count_on(group), to=[following])
    with contextlib.suppress(RuntimeError):
        minimum(torch.zeros(1, device="cpu"), meshes[0].world.control, _TAG)
        # No rank reads any more. A sender needs the others' listeners, so those stop after it.
        _join(thread for thread in _helper_threads() if thread.name != LISTENER)
        minimum(torch.zeros(1, device="cpu"), meshes[0].world.control, _TAG)
        for channel in chain.from_iterable(channels[mesh] for mesh in meshes):
            channel.stop()
        _join(_helper_threads())


def _helper_threads() -> list[threading.Thread]:
    ours = (thread for thread in threading.enumerate() if thread.name.startswith("sharded2d-"))
    return [thread for thread in ours if thread.daemon and thread.is_alive()]


def _join(threads: Iterable[threading.Thread]) -> None:
    deadline = time.monotonic() + TIME_FOR_A_THREAD_TO_END
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _left_open(mesh: Mesh) -> list[dist.ProcessGroup]:
    """Reads need the first. Closing a device's group would not reach the other ranks."""
    return [mesh.world.control, *(a.group for a in mesh.axes if a.group.name() != "gloo")]


def _count_on(group: dist.ProcessGroup) -> int:
    return exchanges_started[group] if group.name() == "gloo" else collectives_started(group)


def _on_end_of_another(
    mesh: Mesh, channel: SideChannel, sender: int, index: int, count: int
) -> None:
    def watch() -> None:
        group = _left_open(mesh)[index]
        while not has_ended.wait(CHECK_EVERY):
            if _count_on(group) > count:
                log.error(
                    f"Rank {sender} has left its script, while rank {mesh.world.rank} waits for "
                    "it. Look for the cause in that rank's output."
                )
                channel.send(Topic.ABORT)
                _abort()
                return

    threading.Thread(target=watch, name="sharded2d-ending", daemon=True).start()


def _abort() -> None:
    """Make every wait for another rank raise, and so also that of a rank that has ended."""
    close_groups(group for mesh in list(_channels[os.getpid()]) for group in _left_open(mesh))
