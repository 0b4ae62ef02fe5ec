"""Muon's step beside stock Muon on DTensors: `python -m benchmarks.muon`.

Both models live in the same ranks, and take turns.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from benchmarks.launch import results_of
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import parallelize


def muon_for(model: torch.nn.Module) -> torch.optim.Muon:
    return torch.optim.Muon([p for p in model.net.layers.parameters() if p.ndim == 2], lr=0.01)


def seconds_for(optimizer: torch.optim.Optimizer) -> float:
    dist.barrier()
    start = time.perf_counter()
    optimizer.step()
    dist.barrier()
    return time.perf_counter() - start


def measure(options: argparse.Namespace) -> list[tuple[float, float]]:
    dist.init_process_group("gloo")
    mesh = Mesh(Layout(options.ranks, 1), torch.device("cpu"))
    theirs, ours = SmallLlama(width=options.width), SmallLlama(width=options.width)
    for module in (*theirs.net.layers, theirs.net):
        fully_shard(module, mesh=mesh.device_mesh["data_parallel"])
    sharded = parallelize(ours, mesh, Settings.checked(engine=options.engine))
    stock, distributed = muon_for(theirs), muon_for(ours)
    sharded.adopt_optimizer(distributed)
    tokens = torch.randint(256, (2, 32))
    theirs(tokens).square().mean().backward()
    with sharded.step(tokens):
        loss = ours(tokens).square().mean()
    sharded.backward(loss)
    return [(seconds_for(stock), seconds_for(distributed)) for _ in range(options.turns + 1)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--engine", default="fsdp2")
    options = parser.parse_args()
    turns = results_of(options.ranks, lambda: measure(options), seconds=3600)[0]
    stock, distributed = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
    ratios = [theirs / ours for theirs, ours in turns]
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {options.width} | {stock:.0f} ms | {distributed:.0f} ms | {spread} |")


if __name__ == "__main__":
    main()
