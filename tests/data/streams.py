"""Streams of numbered rows, of each kind that users have, and runs that stop and resume on them."""

import json
import os
import random
from pathlib import Path

import datasets
import litdata
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from litdata.streaming import Cache
from torch.utils.data import IterableDataset, get_worker_info

from tests.harness import launch, weights_of
from tests.integrations.test_fabric import launched
from tests.models import MLP, WIDTH, Regression, sgd

ROWS = 100
FILES = (31, 7, 0, 22, 40)  # their rows


def write_files(kind, sizes=FILES, folder="files"):
    Path(folder).mkdir(exist_ok=True)
    for number in range(len(sizes)):
        ids = list(range(sum(sizes[:number]), sum(sizes[: number + 1])))
        path = Path(folder, f"{number}.{kind}")
        if kind == "parquet" and ids:
            pq.write_table(pa.table({"id": ids}), path, row_group_size=8)
        elif ids:
            path.write_text("".join(json.dumps({"id": each}) + "\n" for each in ids))


def from_files(kind, folder="files"):
    files = sorted(map(str, Path(folder).glob(f"*.{kind}")))
    builder = "parquet" if kind == "parquet" else "json"
    return datasets.load_dataset(builder, data_files=files, split="train", streaming=True)


def write_chunks(rows=ROWS, folder="chunks", first=0):
    os.makedirs(folder)
    cache = Cache(folder, chunk_size=9)
    for index in range(rows):
        cache[index] = {"id": first + index}
    cache.done()
    cache.merge()


def from_chunks(**options):
    return litdata.StreamingDataset("chunks", **options)


def ids_of_worker(ids):
    info = get_worker_info()
    return list(ids if info is None else ids[info.id :: info.num_workers])


class Plain(IterableDataset):
    """It shuffles through a buffer, with the global generator."""

    def __init__(self, ids=range(ROWS)):
        self.ids = ids

    def __iter__(self):
        buffer = []
        for each in ids_of_worker(self.ids):
            buffer.append({"id": each})
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class Sized(Plain):
    def __len__(self):
        return len(self.ids)


class Stateful(Plain):
    position = 0

    def __iter__(self):
        ids = ids_of_worker(self.ids)
        while self.position < len(ids):
            self.position += 1
            yield {"id": ids[self.position - 1]}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def vectors_of(batch):
    return torch.sin(batch["id"][:, None] * torch.arange(1.0, WIDTH + 1, device=batch["id"].device))


class Counting(Regression):
    def __init__(self):
        super().__init__(MLP())
        self.seen = []

    def training_step(self, batch, batch_idx):
        ids = self.all_gather(batch["id"]).flatten().tolist()  # It leaves out repeats.
        self.seen.append((self.current_epoch, self.global_step + 1, batch_idx, ids))
        return super().training_step(vectors_of(batch), batch_idx)


def by_trainer(run, loader, stop=None, resumes=False, epochs=1, model=None, **options):
    """Return (epoch, step, ids) of each global batch up to the save at step `stop`, and weights."""
    model = model or Counting()
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=stop or 0, save_top_k=-1)
    options |= {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": epochs}
    trainer = run.trainer(max_steps=stop + 1 if stop else -1, **options)
    trainer.fit(model, loader, ckpt_path="latest.ckpt" if resumes else None)
    if stop and trainer.is_global_zero:
        os.replace(f"step={stop}.ckpt", "latest.ckpt")
    seen = model.seen
    if run.layout:  # An idle rank may skip its step.
        torch.distributed.all_gather_object(everyones := [None] * run.world_size, seen)
        seen = sorted({each[:3]: each for own in everyones for each in own}.values())
    kept = [(epoch, step, ids) for epoch, step, _, ids in seen if not stop or step <= stop]
    return kept, weights_of(model)


def by_fabric(run, loader, stop=None, resumes=False, epochs=1, loads_first=False):
    """As `by_trainer`."""
    fabric, net, seen = launched(run), MLP(), []
    net, optimizer = fabric.setup(net, sgd(net))
    state = {"net": net, "optimizer": optimizer, "loader": loader, "epoch": 0, "step": 0}
    if resumes and loads_first:
        fabric.load("latest.ckpt", state)
    batches = fabric.setup_dataloaders(loader)
    if resumes and not loads_first:
        fabric.load("latest.ckpt", state)
    for epoch in range(state["epoch"], epochs):
        state["epoch"] = epoch
        for batch in batches:
            rows = vectors_of(batch)
            fabric.backward((net(rows) - rows).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            ids = fabric.all_gather(batch["id"]).flatten().tolist()
            seen.append((state["epoch"], state["step"], ids))
            if state["step"] == stop:
                fabric.save("latest.ckpt", state)
                return seen, weights_of(net)
    return seen, weights_of(net)


def across(layouts, train, make, stops=(3, 6), **options):
    """Train at each layout in turn, each from the last one's save. Return all global batches."""
    seen = []
    for number, (layout, stop) in enumerate(zip(layouts, [*stops, None], strict=True)):

        def scenario(run, stop=stop, resumes=number > 0):
            return train(run, make(run), stop, resumes, **options)[0]

        seen += launch(layout, scenario)[0]
    return seen


def ids_in(seen, epoch=0):
    return [each for own_epoch, _, ids in seen if own_epoch == epoch for each in ids]
