"""Simulated: one rank of a Llama-70B job, on torch's fake process group, and its checkpoint's plan.

Nothing is sent, and weights are untouched memory. The plan is proved on a narrow model of the same
structure, since a fake group cannot prove one.
"""

import argparse
import math
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.launch import results_of
from benchmarks.memory import status_bytes
from lightning_sharded.checkpoint.format.manifest import Chunk, Extent, parse_manifest
from lightning_sharded.checkpoint.snapshot import Held, Snapshot
from lightning_sharded.checkpoint.write import choose_writers, manifest_of
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init import deferred
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.parallel.tensor.apply import apply_plan
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.planning.offline import CPU, resolve_offline
from lightning_sharded.sharding.backends.fsdp2.unit import FSDP2Sharder
from lightning_sharded.sharding.options import EngineOptions, ShardingInput
from lightning_sharded.sharding.sharded_engine import ShardedEngine
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.shards import cut_of

TP = 8
SHAPE = {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80}
FULL = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
NARROW = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 2004}


def on_meta(sizes):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE, **sizes))
    initialize_meta(model)
    return model


def untouched(parameter):
    deferred.forget(parameter)
    return torch.empty(parameter.shape)


def set_up(dp):
    plan = resolve_offline(on_meta(NARROW), {}, TP)
    before, started = status_bytes("RssAnon"), time.perf_counter()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=dp * TP)
    mesh = Mesh(Layout(dp, TP), CPU, None, control_backend="fake")
    groups = time.perf_counter() - started
    model = on_meta(FULL)
    cuts = apply_plan(
        model, plan, Peers(mesh.tensor_parallel.group), CheckGroup(mesh.tensor_parallel, CPU)
    )
    source = ShardingInput(untouched, *cuts, compiled=())
    sharder = FSDP2Sharder(mesh, EngineOptions())
    ShardedEngine(
        model,
        source,
        sharder,
        Lockstep(mesh.gradient_average, mesh.tensor_parallel, sharder.server),
        lambda: None,
    )
    share = sum(p.to_local().nbytes for p in model.parameters())
    cells = [f"{groups:.1f} s", f"{time.perf_counter() - started:.0f} s", f"{share / 1e6:.0f} MB"]
    cells.append(f"{(status_bytes('RssAnon') - before) / 1e6:.0f} MB")
    return cells, [
        (n, p.shape, cut_of(p), p.ndim > 1 or "layers" in n) for n, p in model.named_parameters()
    ]


def plan_checkpoint(dp, weights):
    """The weights alone. AdamW's state triples it all."""
    offers, boxes, layout = [], [], Layout(dp, TP)
    for rank in range(dp * TP):
        boxes.append([])
        for name, shape, cut, sharded in weights:
            sharding = Sharding(layout, rank, shape, cut, sharded)
            ((offsets, _),) = sharding.boxes
            boxes[-1].append((name, offsets, sharding.local_shape))
        offers.append([(name, at, 4 * math.prod(sizes)) for name, at, sizes in boxes[-1]])
    started = time.perf_counter()
    chosen = choose_writers(offers)
    planning = time.perf_counter() - started

    written = []
    for rank, positions in enumerate(chosen):
        file, start = f"{'0' * 16}.rank{rank}.bin", 0
        written.append([])
        for position in positions:
            (name, *box), length = boxes[rank][position], offers[rank][position][2]
            written[-1].append((name, Chunk(*box, Extent(file, start, length, 2**32 - 1))))
            start += length
    snapshot = Snapshot({name: Held(torch.float32, s, []) for name, s, *_ in weights}, b"", {})
    started = time.perf_counter()
    data = manifest_of(snapshot, f"{'0' * 16}.rest.pt", written).to_bytes()
    writing = time.perf_counter() - started
    started = time.perf_counter()
    parse_manifest(data, "")
    return [
        f"{planning:.1f} s",
        f"{writing:.1f} s",
        f"{len(data) / 1e6:.0f} MB",
        f"{time.perf_counter() - started:.1f} s",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, nargs="+", default=[16, 32, 64])
    columns = [
        "layout",
        "groups",
        "set-up",
        "share",
        "held",
        "save's plan",
        "its manifest",
        "of",
        "parsed in",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for dp in parser.parse_args().dp:
        cells, weights = results_of(1, partial(set_up, dp), 1800)[0]
        cells += results_of(1, partial(plan_checkpoint, dp, weights), 1800)[0]
        print(f"| {dp}x{TP} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
