"""The scripts that no page's test compares with one device learn as one device does."""

import json
import os
import random
import runpy
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from lightning.pytorch import Callback, seed_everything
from torch.utils.data import DataLoader

from lightning_sharded.demos.text import TextData
from tests.harness import ROOT, Failure, assert_close, launch, outcomes, reference
from tests.integrations.test_fabric import launched


@pytest.mark.extended
@pytest.mark.parametrize(("script", "layout"), [("experts", "2x2"), ("long_sequences", "1x1c2")])
def test_script_learns_as_one_device_does(script, layout):
    def scenario(run):
        name = "__main__" if run.layout else "example"
        found = runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name=name)
        if run.layout:
            return found["trainer"].callback_metrics["loss"]
        seed_everything(0)
        long = {"tokens": 2048, "global_batch_size": 2} if script == "long_sequences" else {}
        model = found["LongReader" if long else "Mixture"]()
        (trainer := run.trainer(max_steps=10)).fit(model, TextData(**long))
        return trainer.callback_metrics["loss"]

    loss = launch(layout, scenario, accelerator="cpu")[0]
    assert_close(loss, reference(scenario, accelerator="cpu"))
    assert loss < 4.5  # A model that knows nothing has 5.5.


class Killing(Callback):
    """Writes down the rows that each step trains on, and kills all ranks after step `last`."""

    def __init__(self, last):
        self.last = last

    def setup(self, trainer, module, stage):
        module.model_step, module.training_step = module.training_step, partial(self.step, module)

    def step(self, module, batch, batch_idx):
        rows = module.all_gather(batch["labels"]).flatten(0, 1)  # It leaves out repeats.
        if module.device_mesh.get_local_rank("tensor_parallel") == 0:
            with open(f"rows-{module.global_rank}.jsonl", "a") as file:
                print(json.dumps([module.global_step + 1, batch_idx, rows.tolist()]), file=file)
        return module.model_step(batch, batch_idx)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.last:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("kind", ["parquet", pytest.param("jsonl", marks=pytest.mark.extended)])
def test_pretraining_that_is_killed_and_resized_trains_on_each_row_once(kind):
    example = runpy.run_path(str(ROOT / "examples/pretrain.py"))
    draw, files, texts = random.Random(0), [], []
    for number, count in enumerate([90, 10, 45, 60, 5, 30, 70]):
        own = [f"{number}.{index} " + "x" * draw.randrange(40) for index in range(count)]
        shard = datasets.Dataset.from_dict({"text": own, f"of {number}": [number] * count})
        files.append(f"{number}.{kind}")
        (shard.to_parquet if kind == "parquet" else shard.to_json)(files[-1])
        texts += own

    rows, steps = [], []
    for layout, last, saved in (("2x2", 7, 5), ("3x1", 13, 10), ("1x2", None, 99)):

        def scenario(run, last=last):
            sizes = f"--devices={run.world_size}", f"--tensor-parallel={run.tp}"
            sys.argv = ["pretrain.py", *files, *sizes, "--tokens=16", "--steps=99"]
            example["main"]([Killing(last)])

        ended = outcomes(layout, scenario, accelerator="cpu")
        assert [isinstance(each, Failure) for each in ended] == [bool(last)] * len(ended), ended
        batches = {}
        for path in Path().glob("rows-*.jsonl"):
            lines = map(json.loads, path.read_text().splitlines())
            batches |= {(step, index): own for step, index, own in lines if step <= saved}
            path.unlink()
        steps += sorted({step for step, _ in batches})
        rows += [tuple(row) for own in batches.values() for row in own]

    tokenizer = transformers.ByT5Tokenizer()
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > 15
    trained = Counter(token for row in rows for token in row if token != -100)
    assert trained == Counter(token for text in texts for token in tokenizer(text)["input_ids"])
    whole = launch("1x1", lambda run: rows_of_an_epoch(run, example, files, tokenizer))[0]
    assert sorted(rows) == sorted(whole)


def rows_of_an_epoch(run, example, files, tokenizer):
    stream = example["packed_stream"](list(map(Path, files)), tokenizer, 16)
    loader = launched(run).setup_dataloaders(DataLoader(stream, None))
    return [tuple(torch.as_tensor(row["labels"]).tolist()) for row in loader]
