"""Simulated: rank 0 of a large Llama job, on torch's fake process group, and its checkpoint.

Nothing is sent, no file is written, and weights are untouched memory. The plan is proved on a
narrow model of the same structure, since a fake group cannot prove one.
"""

import argparse
import math
import pickle
import time
from collections import Counter
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.launch import results_of
from benchmarks.memory import status_bytes
from lightning_sharded.checkpoint.file.index import BlockedEntry
from lightning_sharded.checkpoint.file.plan import plan_file
from lightning_sharded.checkpoint.format.chunks import Extent
from lightning_sharded.checkpoint.format.grid import cells_in, shape_of
from lightning_sharded.checkpoint.format.index import ROW_BYTES
from lightning_sharded.checkpoint.format.manifest import parse_manifest
from lightning_sharded.checkpoint.snapshot import Held, Snapshot
from lightning_sharded.checkpoint.write import Written, manifest_of, tasks_of
from lightning_sharded.checkpoint.writers import entries_on_grids
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.lockstep.side_channel import SideChannel
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init import deferred
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.parallel.tensor.apply import AppliedPlan, apply_plan
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.planning.offline import CPU, resolve_offline
from lightning_sharded.sharding.backends.fsdp2.unit import FSDP2Engine
from lightning_sharded.sharding.options import EngineOptions, ShardingInput
from lightning_sharded.sharding.sharding_manager import ShardingManager
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.shards import sharding_of

TP = 8
MODELS = {
    "70B": {"heads": 64, "layers": 80, "width": 8192, "mlp": 28672, "vocabulary": 128256},
    "405B": {"heads": 128, "layers": 126, "width": 16384, "mlp": 53248, "vocabulary": 128256},
}
SAVE = "0" * 16


def on_meta(heads, layers, width, mlp, vocabulary):
    config = LlamaConfig(
        num_attention_heads=heads,
        num_key_value_heads=TP,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        vocab_size=vocabulary,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    initialize_meta(model)
    return model


def untouched(parameter):
    deferred.forget(parameter)
    return torch.empty(parameter.shape)


def set_up(sizes, dp):
    """Return the figures, and the sharding of each weight."""
    narrow = {"width": 2 * sizes["heads"], "mlp": 448, "vocabulary": 2004}
    plan = resolve_offline(on_meta(**sizes | narrow), {}, TP)
    before, started = status_bytes("RssAnon"), time.perf_counter()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=dp * TP)
    mesh = Mesh(Layout(dp, TP), CPU, None, control_backend="fake")
    model = on_meta(**sizes)
    cuts, layers = apply_plan(
        model,
        AppliedPlan(plan),
        Peers(mesh.tensor_parallel.group),
        CheckGroup(mesh.tensor_parallel, CPU),
    )
    engine = FSDP2Engine(mesh, EngineOptions())
    lockstep = Lockstep(mesh.gradient_average, mesh.same_batch, engine.server)
    with mock.patch.object(SideChannel, "_listen"):  # A fake group would hand it noise at once.
        manager = ShardingManager(model, engine, lockstep, lambda _: None, lambda _: False)
    manager.shard(model, ShardingInput(untouched, cuts, layers, compiled={}))
    figures = {
        "set-up": time.perf_counter() - started,
        "share": sum(p.to_local().nbytes for p in model.parameters()),
        "held": status_bytes("RssAnon") - before,
    }
    return figures, {name: sharding_of(p) for name, p in model.named_parameters()}


def snapshot_at(rank, weights):
    """A rank's pieces of the weights and of AdamW's two moments, on the meta device."""
    tensors = {}
    for name, own in weights.items():
        sharding = Sharding(own.layout, rank, own.shape, own.cut, own.rows_over)
        pieces = sharding.pieces(torch.empty(sharding.local_shape, device="meta"))
        moments = [f"optimizer_states/0/state/{name}/{key}" for key in ("exp_avg", "exp_avg_sq")]
        for key in (f"state_dict/{name}", *moments):
            tensors[key] = Held(torch.float32, own.shape, pieces, sharding)
    return Snapshot(tensors, b"", {})


def reports_of_all_ranks(entries, world_size):
    """What each rank would tell rank 0 of its file."""
    sizes, chunks = Counter(), Counter()
    alike = Counter((entry.on_grid.grid, entry.on_grid.first_rank) for entry in entries.values())
    for (grid, first_rank), tensors in alike.items():
        for cell in cells_in(grid, [0] * len(grid), shape_of(grid)):
            sizes[first_rank + cell.rank] += tensors * 4 * math.prod(cell.sizes)
            chunks[first_rank + cell.rank] += tensors
    reports = []
    for rank in range(world_size):
        file = f"{SAVE}.rank{rank}.bin"
        index = Extent(file, sizes[rank], chunks[rank] * ROW_BYTES, 2**32 - 1)
        reports.append(Written(file, index.start + index.length, index, []))
    return reports


def plan_checkpoint(weights):
    """Rank 0's work in a save, and that of a rank in the middle in a load at the same layout."""
    world_size = next(iter(weights.values())).layout.world_size
    snapshot = snapshot_at(0, weights)
    started = time.perf_counter()
    entries = entries_on_grids(snapshot, snapshot.tensors)
    tasks_of(0, snapshot, entries, dealt=())
    figures = {"save's plan": time.perf_counter() - started}

    messages = [pickle.dumps(report) for report in reports_of_all_ranks(entries, world_size)]
    started = time.perf_counter()
    written = [pickle.loads(message) for message in messages]
    data = manifest_of(snapshot, entries, f"{SAVE}.rest.pt", written).to_bytes()
    figures["commit"] = time.perf_counter() - started
    figures |= {"reports": sum(map(len, messages)), "manifest": len(data)}

    snapshot = snapshot_at(world_size // 2 + 1, weights)
    started = time.perf_counter()
    saved = parse_manifest(data, "").tensors
    writers = {
        chunk.place.rank
        for key, held in snapshot.tensors.items()
        for piece in held.pieces
        for chunk in saved[key].chunks_near(piece.offsets, [side.stop for side in piece.box])
    }
    return figures | {"load's plan": time.perf_counter() - started, "files read": len(writers)}


def plan_single_file(weights):
    """Rank 0's plan for one file, what the ranks write and hold, and what one reads in a load."""
    world_size = next(iter(weights.values())).layout.world_size
    snapshot = snapshot_at(0, weights)
    started = time.perf_counter()
    plan = plan_file(snapshot, snapshot.tensors.keys(), [], world_size)
    figures = {"file's plan": time.perf_counter() - started}
    sizes = [[record.member.size for record in own] for own in plan]
    figures["mean written"] = sum(map(sum, sizes)) // world_size
    figures["most written"] = max(map(sum, sizes))
    figures["most held"] = max(max(own, default=0) for own in sizes)
    read = 0
    for held in snapshot_at(world_size // 2 + 1, weights).tensors.values():
        entry = BlockedEntry(held.dtype, tuple(held.shape), checksums=Counter())
        ranges = ((piece.offsets, [side.stop for side in piece.box]) for piece in held.pieces)
        read += sum(
            e.length for e in {c.place for each in ranges for c in entry.chunks_near(*each)}
        )
    return figures | {"read from the file": read}


def as_cell(column, value):
    if column == "files read":
        return str(value)
    return f"{value:.2f} s" if isinstance(value, float) else f"{value / 1e6:,.2f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="70B")
    parser.add_argument("--dp", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    for row, dp in enumerate(options.dp):
        figures, weights = results_of(1, partial(set_up, MODELS[options.model], dp), 1800)[0]
        figures |= results_of(1, partial(plan_checkpoint, weights), 1800)[0]
        figures |= results_of(1, partial(plan_single_file, weights), 1800)[0]
        if row == 0:
            print(f"| model | layout | {' | '.join(figures)} |\n{'|---' * (2 + len(figures))}|")
        cells = [as_cell(*figure) for figure in figures.items()]
        print(f"| {options.model} | {dp}x{TP} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
