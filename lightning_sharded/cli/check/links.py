"""Measuring the links between ranks, and the speed of their devices."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from lightning_sharded.advisor.hardware import Device, Link, Speeds
from lightning_sharded.advisor.shape_only import ShapeOnlyMode
from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.collectives import all_reduce
from lightning_sharded.comm.memory import total_memory
from lightning_sharded.comm.mesh import Axis, Mesh

LARGE_BYTES = {"cpu": 2**23, "cuda": 2**26}
MATRIX_ROWS = {"cpu": 2**9, "cuda": 2**12}


def measure_speeds(mesh: Mesh) -> Speeds:
    """Return the speeds with all ranks at work at once. A collective.

    The mesh's tensor-parallel peers must be the ranks of a node.
    """
    node, nodes = mesh.tensor_parallel, mesh.distinct_batches
    return Speeds(_device(mesh), _link(mesh, node), _link(mesh, nodes), node.size, nodes.size)


def link_rows(mesh: Mesh, speeds: Speeds) -> list[list[str]]:
    """Return the rows of the table of links. A collective."""
    rows = [
        [name, str(ranks), _milliseconds(link.latency), f"{link.bandwidth / 1e9:.2f} GB/s"]
        for name, ranks, link in (
            ("In a node", speeds.node_size, speeds.in_node),
            ("Between nodes", speeds.nodes, speeds.between_nodes),
        )
        if link is not None
    ]
    if mesh.world.size > 1:
        latency = _median_time(mesh, partial(extremes, 0, mesh.world.control))
        rows.append(["Control (gloo)", str(mesh.world.size), _milliseconds(latency), ""])
    return rows


def _link(mesh: Mesh, axis: Axis) -> Link | None:
    if axis.size == 1:
        return None
    size = LARGE_BYTES.get(mesh.device.type, LARGE_BYTES["cpu"])
    small, large = (torch.zeros(count, device=mesh.device) for count in (1, size // 4))
    latency = _median_time(mesh, partial(all_reduce, small, axis.group))
    seconds = _median_time(mesh, partial(all_reduce, large, axis.group))
    # What a ring sends over each link, which NCCL's own tests call the bus bandwidth.
    return Link(latency, 2 * (axis.size - 1) / axis.size * size / seconds)


def _device(mesh: Mesh) -> Device:
    device, is_gpu = mesh.device, mesh.device.type == "cuda"
    rows = MATRIX_ROWS.get(device.type, MATRIX_ROWS["cpu"])

    def seconds(work: Callable[[], object]) -> float:
        """Several in a row last long enough to show that ranks share a core."""
        return _median_time(mesh, lambda: all(work() is not None for _ in range(8))) / 8

    def flops(dtype: torch.dtype) -> float:
        matrix = torch.full((rows, rows), 1 / rows, dtype=dtype, device=device)
        return 2 * rows**3 / seconds(lambda: matrix @ matrix)

    values = torch.ones(4 * rows, rows, device=device)
    bandwidth = 2 * values.nbytes / seconds(values.neg)
    full = flops(torch.float32)
    return Device(
        torch.cuda.get_device_name(device) if is_gpu else "CPU",
        total_memory(device, mesh.tensor_parallel.size),
        flops(torch.float16) if is_gpu else full,
        full,
        bandwidth,
        seconds(_tiny_step(device)) / _count_operations(_tiny_step(torch.device("cpu"))),
    )


def _tiny_step(device: torch.device) -> Callable[[], object]:
    """Its time is all the host's."""
    model = nn.Sequential(*(nn.Linear(2, 2, device=device) for _ in range(16)))
    inputs, weights = torch.ones(1, 2, device=device), list(model.parameters())
    return lambda: torch.autograd.grad(model(inputs).sum(), weights)


def _count_operations(work: Callable[[], object]) -> int:
    with ShapeOnlyMode() as mode:
        work()
    return mode.work.operations


def _median_time(mesh: Mesh, work: Callable[[], object], repeats: int = 7) -> float:
    """That of the slowest rank. The first call also connects, and the median leaves it out."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter_ns()
        work()
        torch.get_device_module(mesh.device).synchronize()
        times.append(time.perf_counter_ns() - start)
    _, slowest = extremes(int(statistics.median(times)), mesh.world.control)
    return slowest / 1e9


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
