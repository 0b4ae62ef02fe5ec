"""Shared gradients, in buckets and one at a time: python -m benchmarks.shared"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.launch import results_of
from lightning_sharded import mark_shared

PARAMETERS, ELEMENTS, STEPS = 64, 128, 200


def measure():
    dist.init_process_group("gloo")
    sides = [[nn.Parameter(torch.ones(ELEMENTS)) for _ in range(PARAMETERS)] for _ in range(2)]
    for marked, hooked in zip(*sides, strict=True):
        mark_shared(marked, reduce="sum", group=dist.group.WORLD)
        hooked.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    times = [[], []]
    for _ in range(STEPS):
        for parameters, own in zip(sides, times, strict=True):
            loss = torch.stack(parameters).square().sum()
            started = time.perf_counter()
            loss.backward()
            own.append(time.perf_counter() - started)
            for parameter in parameters:
                parameter.grad = None
    return [statistics.median(own) * 1e3 for own in times]


if __name__ == "__main__":
    bucketed, one_by_one = results_of(2, measure)[0]
    print(
        f"{PARAMETERS} gradients: {bucketed:.1f} ms in buckets, {one_by_one:.1f} ms one at a time"
    )
