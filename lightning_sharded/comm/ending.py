"""A rank whose script has ended stays until all have, since the others may still read its shards.

`save_pretrained` on the last line of a script is such a read: rank 0 alone makes it.
"""

import atexit
import contextlib
import gc
import os
import sys
import threading

import torch
import torch.distributed as dist

from lightning_sharded.comm.agreement import close_group, minimum
from lightning_sharded.comm.mesh import Mesh

has_ended = threading.Event()
"""Set once this rank's own code is over, so that no write of its is still to come."""

_TAG = 0x2D2B
_meshes: dict[int, list[Mesh]] = {}  # by process, since a fork inherits this


def wait_for_readers_at_exit(mesh: Mesh) -> None:
    """Have `wait_for_readers` cover this mesh, and run when Python exits."""
    _meshes.setdefault(os.getpid(), []).append(mesh)
    # Handlers run last first, and this one must come before those that destroy the groups.
    atexit.unregister(_unless_failed)
    atexit.register(_unless_failed)


def _unless_failed() -> None:
    if not hasattr(sys, "last_value"):  # Python sets it for an uncaught exception.
        wait_for_readers()


def wait_for_readers() -> None:
    """Serve reads until every rank has ended or one is gone. No collective may follow."""
    meshes = [mesh for mesh in _meshes.pop(os.getpid(), ()) if mesh.world.group is dist.group.WORLD]
    if not meshes:
        return
    gc.disable()  # The model may be garbage by now.
    has_ended.set()
    # A rank that waits for this one in a collective must fail, as if this one had exited.
    groups = {axis.group for mesh in meshes for axis in mesh.axes}
    groups |= {axis.control for mesh in meshes for axis in mesh.axes if axis is not mesh.world}
    for group in groups:
        if group.name() == "gloo":
            close_group(group)
    with contextlib.suppress(RuntimeError):
        minimum(torch.zeros(1, device="cpu"), meshes[0].world.control, _TAG)
