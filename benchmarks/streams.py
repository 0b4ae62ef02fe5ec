"""Reading a stream, and resuming it, beside its own loader: python -m benchmarks.streams --help"""

import argparse
import os
import tempfile
import time
from functools import partial

import datasets
import litdata
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets.distributed import split_dataset_by_node
from lightning.fabric import Fabric
from litdata.streaming import Cache
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.launch import results_of, use_equal_conditions
from lightning_sharded.fabric import Sharded2DStrategy

FILES, RANKS = 4, 2


class Plain(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = get_worker_info()
        ids = self.rows if info is None else self.rows[info.id :: info.num_workers]
        return ({"id": each} for each in ids)


def write(rows):
    for number, ids in enumerate(torch.arange(rows).chunk(FILES)):
        pq.write_table(pa.table({"id": ids.numpy()}), f"{number}.parquet", row_group_size=10_000)
    os.mkdir("chunks")
    cache = Cache("chunks", chunk_size=10_000)
    for index in range(rows):
        cache[index] = {"id": index}
    cache.done()
    cache.merge()


def loader_of(kind, is_ours, rank, options):
    settings = {"batch_size": options.batch_size, "num_workers": options.workers}
    if kind == "LitData":
        return litdata.StreamingDataLoader(
            litdata.StreamingDataset("chunks", shuffle=True), **settings
        )
    if kind == "plain":
        rows = range(options.rows)
        return StatefulDataLoader(Plain(rows if is_ours else rows[rank::RANKS]), **settings)
    stream = datasets.load_dataset("parquet", data_files="*.parquet", split="train", streaming=True)
    stream = stream.shuffle(seed=0, buffer_size=10_000)
    stream = stream if is_ours else split_dataset_by_node(stream, rank, RANKS)
    return StatefulDataLoader(stream, **settings)


def read(kind, is_ours, options, resumes):
    """Return the seconds until the save or the first batch after it, and the rows."""
    fabric = Fabric(
        accelerator="cpu", strategy=Sharded2DStrategy() if is_ours else "ddp", devices=RANKS
    )
    fabric.launch()
    loader, ids = loader_of(kind, is_ours, fabric.global_rank, options), []
    batches = fabric.setup_dataloaders(loader) if is_ours else loader
    path, began, seconds = f"{fabric.global_rank}.pt", time.perf_counter(), None
    if resumes:
        loader.load_state_dict(torch.load(path, weights_only=False))
    with torch.no_grad():
        for batch in batches:
            ids.append(batch["id"].clone())
            if resumes and seconds is None:
                seconds = time.perf_counter() - began
            if not resumes and len(ids) == options.before // (RANKS * options.batch_size):
                seconds = time.perf_counter() - began
                torch.save(loader.state_dict(), path)
                break
    return seconds, torch.cat(ids)


def cells(kind, is_ours, options):
    runs = [results_of(RANKS, partial(read, kind, is_ours, options, r), 600) for r in (False, True)]
    reading, resuming = (max(seconds for seconds, _ in run) for run in runs)
    ids = torch.cat([ids for run in runs for _, ids in run])
    missed, repeated = options.rows - len(ids.unique()), len(ids) - len(ids.unique())
    return f"{options.before / reading:,.0f} | {resuming:.1f} | {missed:,} | {repeated:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=["datasets", "LitData", "plain"])
    parser.add_argument("--before", type=int, default=1_000_000, help="the rows before the save")
    parser.add_argument("--batch-size", type=int, default=250)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    options.rows = options.before * 11 // 10
    use_equal_conditions()
    torch.set_num_threads(1)
    print("| stream | loader | rows a second | seconds to resume | missed | repeated |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results_of(1, partial(write, options.rows), 600)
        for kind in options.kinds:
            for side, is_ours in (("its own", False), ("sharded2d", True)):
                print(f"| {kind} | {side} | {cells(kind, is_ours, options)} |", flush=True)


if __name__ == "__main__":
    main()
