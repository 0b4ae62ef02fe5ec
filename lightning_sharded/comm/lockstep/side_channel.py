"""Messages that reach a rank whatever its main thread is doing, even if that is blocked."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from lightning_sharded.comm.mesh import Mesh

LISTENER = "sharded2d-listener"  # the thread's name
_LENGTH = 8  # numbers in a message
_FOREVER = timedelta(days=3650)  # A wait that times out would close the group.


class Topic(IntEnum):
    """What a message is about. Each topic has one handler."""

    READ = 0  # The sender waits for the values of a sharded tensor.
    WAITING = 1  # The sender has long waited for its tensor-parallel peers.
    DEADLOCK = 2
    ENDED = 3  # The sender has left its script.
    ABORT = 4  # The sender waits for a rank that has left its script.
    STOP = 5  # The mesh is about to be reused, or all ranks have left their script.


class SideChannel:
    """A thread on each rank waits for a message, and passes it to the handler of its topic.

    A handler gets the sender's rank and the message's numbers. The thread lasts until the mesh is
    reused, so a handler should hold the model only weakly.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._handlers: dict[Topic, Callable[..., None]] = {}
        self._group, self._tag = mesh.world.control, mesh.new_tag()
        if self._group.size() > 1:
            threading.Thread(target=self._listen, name=LISTENER, daemon=True).start()
            mesh.before_reuse.callback(self.stop)

    def stop(self) -> None:
        """End the listening threads. All ranks must call it, since each can only wake another's."""
        self.send(Topic.STOP, to=[(self._group.rank() + 1) % self._group.size()])

    def subscribe(self, topic: Topic, handler: Callable[..., None]) -> None:
        """Have the listening thread call `handler(sender, *numbers)` for the topic's messages."""
        self._handlers[topic] = handler

    def send(self, topic: Topic, *numbers: int, to: Iterable[int] | None = None) -> None:
        """Send to the given ranks, or to all others. Any thread may call it."""
        own = self._group.rank()
        fields = [topic, own, len(numbers), *numbers]
        message = torch.tensor(fields + [0] * (_LENGTH + 3 - len(fields)), device="cpu")
        for rank in range(self._group.size()) if to is None else to:
            # The main thread finds out by itself that a rank is gone.
            with contextlib.suppress(RuntimeError):
                if rank != own:
                    dist.send(message, group=self._group, tag=self._tag, group_dst=rank)

    def _listen(self) -> None:
        message = torch.empty(_LENGTH + 3, dtype=torch.long, device="cpu")
        with contextlib.suppress(RuntimeError):  # as in `send`
            while True:
                arrival: Any = self._group.recv_anysource([message], self._tag)
                arrival.wait(_FOREVER)
                topic, sender, count, *numbers = message.tolist()
                if topic == Topic.STOP:
                    return
                self._handlers[Topic(topic)](sender, *numbers[:count])
