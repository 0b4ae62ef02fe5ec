"""Measuring the links between ranks."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.mesh import Axis, Mesh

LARGE_BYTES = {"cpu": 2**23, "cuda": 2**26}


def link_rows(mesh: Mesh) -> list[list[str]]:
    """Return the rows of the table of links. A collective.

    The mesh's tensor-parallel peers must be the ranks of a node.
    """
    rows = []
    for name, axis in (
        ("In a node", mesh.tensor_parallel),
        ("Between nodes", mesh.distinct_batches),
    ):
        if axis.size > 1:
            size = LARGE_BYTES.get(mesh.device.type, LARGE_BYTES["cpu"])
            latency, seconds = _all_reduce_time(mesh, axis, 4), _all_reduce_time(mesh, axis, size)
            # What a ring sends over each link, which NCCL's own tests call the bus bandwidth.
            bandwidth = 2 * (axis.size - 1) / axis.size * size / seconds
            rows.append(
                [name, str(axis.size), _milliseconds(latency), f"{bandwidth / 1e9:.2f} GB/s"]
            )
    if mesh.world.size > 1:
        latency = _median_time(mesh, partial(extremes, 0, mesh.world.control))
        rows.append(["Control (gloo)", str(mesh.world.size), _milliseconds(latency), ""])
    return rows


def _all_reduce_time(mesh: Mesh, axis: Axis, size: int) -> float:
    values = torch.zeros(size // 4, device=mesh.device)

    def all_reduce() -> None:
        dist.all_reduce(values, group=axis.group)
        torch.get_device_module(mesh.device).synchronize()

    return _median_time(mesh, all_reduce)


def _median_time(mesh: Mesh, work: Callable[[], object], repeats: int = 7) -> float:
    """That of the slowest rank. The first call also connects, and the median leaves it out."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter_ns()
        work()
        times.append(time.perf_counter_ns() - start)
    _, slowest = extremes(int(statistics.median(times)), mesh.world.control)
    return slowest / 1e9


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
