"""What a rank does in a save or a load does not grow with ranks x tensors."""

import itertools
import json
import os
import resource
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything

from benchmarks import scale
from benchmarks.launch import results_of
from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from lightning_sharded.checkpoint.format.grid import cells_in, grid_of, shape_of
from lightning_sharded.checkpoint.saving import Save
from lightning_sharded.checkpoint.snapshot import Held, Snapshot, take_snapshot
from lightning_sharded.checkpoint.storage.files import MOST_OPEN_ON_A_RANK
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.write import manifest_of, tasks_of, write_pieces
from lightning_sharded.checkpoint.writers import entries_on_grids
from lightning_sharded.comm.layout import REPLICAS_OF, Layout, Role
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding
from tests.harness import assert_identical, assert_refused, command, launch, weights_of
from tests.models import Language, adamw, tokens, vectors
from tests.saving import Stamped, save_after

CUTS = (None, Cut(0, (23,)), Cut(0, (13, 1, 9)), Cut(1, (5,)), Cut(1, (2, 3)), Cut(2, (2,)))
LAYOUTS = (Layout(1, 2), Layout(5, 2), Layout(6, 3, 2), Layout(4, 2, 2, cp=2), Layout(30, 1))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_cells_of_a_grid_are_the_pieces_of_the_ranks(layout):
    shape = torch.Size((23, 5, 2))
    for cut, rows_over in itertools.product(CUTS, (None, *REPLICAS_OF)):
        sharding = Sharding(layout, 0, shape, cut, rows_over)
        pieces = {
            (piece.offsets, tuple(piece.values.shape), holder.rank)
            for holder in map(sharding.at, sharding.holders())
            for piece in holder.pieces(torch.empty(holder.local_shape))
        }
        grid = grid_of(sharding.at(layout.world_size - 1))
        assert shape_of(grid) == shape
        assert sorted(cells_in(grid, (0, 0, 0), shape)) == sorted(pieces)
        for offsets, sizes, rank in pieces:
            ends = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
            assert list(cells_in(grid, offsets, ends)) == [(offsets, sizes, rank)]


def test_save_lists_no_sharded_chunk_and_a_rank_resumes_from_its_own_file():
    def save(run):
        seed_everything(0)
        save_after(run, Language(adamw), 1, plugins=[ShardedCheckpointIO(single_file=False)])

    launch("2x2", save)
    tensors = json.loads(Path("saved.ckpt/manifest.json").read_text())["tensors"]
    listed = [key for key, entry in tensors.items() if entry["shape"] and "grid" not in entry]
    assert listed == ["state_dict/net.positions"]  # a buffer
    # Each rank's generators are one leaf, and equal ones are saved once.
    first, second = load_full_checkpoint("saved.ckpt")["sharded2d"]["rng"]
    assert first is second and first.dtype == torch.uint8

    def resume(run):
        original, bytes_by_writer = os.preadv, [0] * 4

        def counted(descriptor, *arguments):
            count = original(descriptor, *arguments)
            name = os.readlink(f"/proc/self/fd/{descriptor}")
            if name.endswith(".bin"):
                bytes_by_writer[int(name.removesuffix(".bin")[-1])] += count
            return count

        os.preadv = counted
        run.fit(Language(adamw), tokens(), ckpt_path="saved.ckpt", max_steps=1)
        return bytes_by_writer

    sizes = [file.stat().st_size for file in sorted(Path("saved.ckpt").glob("*.bin"))]
    assert max(sizes) < 1.3 * min(sizes)  # The first has the buffer too.
    for rank, read in enumerate(launch("2x2", resume)):
        assert read[rank] == sizes[rank]


def save_as_many_ranks(weights, layout, folder):
    """Write what a job of this layout would, one rank after the other."""
    cuts = {"net.0.weight": Cut(0, (600,)), "net.1.weight": Cut(1, (600,))}
    first = take_snapshot({"state_dict": weights, "pytorch-lightning_version": "2.6.0"}, True)
    save, written, entries = "0" * 16, [], {}
    os.mkdir(folder)
    for rank in range(layout.world_size):
        tensors = {}
        for name, whole in weights.items():
            sharding = Sharding(layout, rank, whole.shape, cuts.get(name), Role.WEIGHT_SHARDS)
            pieces = sharding.pieces(sharding.share_of(whole))
            tensors[f"state_dict/{name}"] = Held(whole.dtype, whole.shape, pieces, sharding)
        snapshot = Snapshot(tensors, first.rest, {})
        entries = entries or entries_on_grids(snapshot, tensors)
        file = Location.of(f"{folder}/{save}.rank{rank}.bin")
        written.append(
            write_pieces(file, tasks_of(rank, snapshot, entries, dealt=()), Save(file, None))
        )
    Path(folder, f"{save}.rest.pt").write_bytes(first.rest)
    manifest = manifest_of(first, entries, f"{save}.rest.pt", written)
    Path(folder, "manifest.json").write_bytes(manifest.to_bytes())


def test_checkpoint_of_300_ranks_loads_with_few_open_files_and_each_is_checked():
    weights = dict(Stamped(600).state_dict())
    save_as_many_ranks(weights, Layout(75, 4), "many.ckpt")
    assert_identical(load_full_checkpoint("many.ckpt")["state_dict"], weights)
    command("inspect", "many.ckpt")

    class CountsOpenFiles(Stamped):
        def on_load_checkpoint(self, checkpoint):
            links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
            self.open_files = sum("many.ckpt" in link for link in links)

        def validation_step(self, *_):
            pass

    def scenario(run):
        model = CountsOpenFiles(600)
        run.trainer().validate(model, run.loader(vectors()), "many.ckpt", verbose=False)
        loaded = weights_of(model)
        assert_identical(loaded, weights)
        return model.open_files

    assert launch("2x1", scenario) == [MOST_OPEN_ON_A_RANK] * 2
    file = next(Path("many.ckpt").glob("*.rank299.bin"))  # No rank keeps it open.
    file.write_bytes(file.read_bytes() + b"0")
    assert_refused("2x1", scenario, file.name, "should have")


def calls_in(work):
    """The result of `work`, and how many Python functions it calls."""
    events = itertools.count()
    sys.setprofile(lambda _, event, __: event == "call" and next(events))
    try:
        return work(), next(events)
    finally:
        sys.setprofile(None)


def llama_405b(dp, layers):
    shapes = {
        "q": ((16384, 16384), Cut(0, (16384,))),
        "k": ((1024, 16384), Cut(0, (1024,))),
        "down": ((16384, 53248), Cut(1, (53248,))),
        "norm": ((16384,), None),
    }
    return {
        f"layers.{layer}.{name}": Sharding(
            Layout(dp, 8), 0, torch.Size(shape), cut, Role.WEIGHT_SHARDS
        )
        for layer in range(layers)
        for name, (shape, cut) in shapes.items()
    }


def test_a_further_layer_costs_as_much_at_16384_ranks_as_at_128():
    def cost_of_eight_layers(dp):
        (_, few_calls), (more, more_calls) = (
            calls_in(partial(scale.plan_checkpoint, llama_405b(dp, layers))) for layers in (8, 16)
        )
        assert more["files read"] <= 16 and more["manifest"] < 20_000 + 130 * 8 * dp
        assert more["reports"] < 300 * 8 * dp
        return more_calls - few_calls

    assert cost_of_eight_layers(2048) < 1.1 * cost_of_eight_layers(16)


@pytest.mark.extended
def test_set_up_of_a_large_model_touches_memory_for_a_few_shares():
    def set_up():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        figures, _ = scale.set_up(scale.MODELS["70B"] | {"layers": 8}, dp=64)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        return figures["share"], faults * resource.getpagesize()

    share, touched = results_of(1, set_up)[0]
    assert touched < 16 * share  # The parts that tensor parallelism leaves are 64 shares.
