"""The time of a step: a device that computes, beside a link that gathers and reduces."""

from typing import NamedTuple

from lightning_sharded.advisor.hardware import Hardware
from lightning_sharded.advisor.work import Work
from lightning_sharded.comm.layout import Layout, Role


class Time(NamedTuple):
    """The seconds of some work."""

    total: float
    waiting: float  # for other ranks, with nothing to compute meanwhile


class Clock:
    """Follows the first rank through a step.

    A collective of activations holds the device up. A gather or a reduction goes on beside it, one
    at a time, until the device needs its result. A GPU's host runs ahead of it, and so counts only
    where it is the slower one.
    """

    def __init__(self, hardware: Hardware, layout: Layout) -> None:
        self._device, self._is_cpu = hardware.device, hardware.is_cpu
        self._links = {role: hardware.link_of(layout, role) for role in Role}
        self._far = {role for role in Role if hardware.share_between_nodes(layout, role)}
        self._now = self._host = self._link_is_free = self._waiting = 0.0

    def compute(self, work: Work) -> None:
        """Let the time of some operations pass."""
        device = self._device
        seconds = work.moved_bytes / device.memory_bandwidth
        seconds += work.half_flops / device.half_flops + work.full_flops / device.full_flops
        self._host = self._now if self._is_cpu else self._host
        self._host += work.operations * device.seconds_per_operation
        self._now = self._host + seconds if self._is_cpu else max(self._now + seconds, self._host)

    def start(self, role: Role, nbytes: float, collectives: float = 1) -> float:
        """Start to send in the background, and return when that ends."""
        self._link_is_free = max(self._now, self._link_is_free)
        self._link_is_free += self._seconds(role, nbytes, collectives)
        return self._link_is_free

    def wait_until(self, moment: float) -> None:
        """Hold the device up until a transfer has ended."""
        if moment > self._now:
            self._waiting += moment - self._now
            self._now = moment

    def exchange(self, role: Role, nbytes: float, collectives: float = 1) -> None:
        """Send, and wait for that. Between nodes, it shares the network with the weights."""
        if nbytes and role in self._far:
            self.wait_until(self.start(role, nbytes, collectives))
        elif nbytes:
            self.wait_until(self._now + self._seconds(role, nbytes, collectives))

    def lap(self) -> Time:
        """Wait for all transfers, and return the time since the last call."""
        self.wait_until(self._link_is_free)
        time = Time(self._now, self._waiting)
        self._now = self._host = self._link_is_free = self._waiting = 0.0
        return time

    def _seconds(self, role: Role, nbytes: float, collectives: float) -> float:
        link = self._links[role]
        return collectives * link.latency + nbytes / link.bandwidth
