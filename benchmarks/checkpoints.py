"""Save and load beside ModelParallelStrategy: python -m benchmarks.checkpoints --help"""

import argparse
import statistics
import tempfile
import time
from functools import partial

import torch
from lightning.pytorch import Callback

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.launch import results_of
from benchmarks.memory import PeakMemory
from lightning_sharded import ShardedCheckpointIO

# Weights and two AdamW moments, in fp32.
STATES = {
    "100 MB": {"width": 384, "vocabulary": 1024, "heads": 6, "layers": 4, "tokens": 8},
    "1 GB": {"width": 768, "vocabulary": 4096, "heads": 12, "layers": 10, "tokens": 8},
}


class Marks(Callback):
    def setup(self, *_, **__):
        self.started = time.perf_counter()

    def on_train_start(self, *_):
        self.seconds = time.perf_counter() - self.started


def measure(ours, background, sizes, options, folder, measure_memory=False):
    memory = PeakMemory(options.accelerator) if measure_memory else None

    def fit(steps, **resume):
        marks, plugins = Marks(), [ShardedCheckpointIO(async_save=background)] if ours else []
        trainer, model = build(
            "fsdp2" if ours else "taught",
            options.layout,
            options.accelerator,
            sizes,
            max_steps=steps,
            callbacks=marks,
            plugins=plugins,
        )
        trainer.fit(model, own_batches(sizes, options.layout, 4), **resume)
        return trainer, model, marks.seconds

    trainer, model, _ = fit(1)
    trainer.strategy.barrier()
    if memory:
        memory.reset()
        before = memory.read()
    started = time.perf_counter()
    trainer.save_checkpoint(f"{folder}/saved.ckpt")
    save = time.perf_counter() - started
    if background:
        trainer.strategy.load_checkpoint(f"{folder}/saved.ckpt")  # waits for the save
        with torch.no_grad():
            next(model.parameters()).add_(1)
        started = time.perf_counter()
        trainer.save_checkpoint(f"{folder}/again.ckpt")
        later_save = time.perf_counter() - started
    trainer.strategy.checkpoint_io.teardown()
    if memory:
        share = 3 * sum(p.to_local().nbytes for p in model.parameters())
        return (memory.read() - before) / share
    if background:
        return save, later_save
    del trainer, model
    # A load is what a start-up with a checkpoint takes beyond one without.
    without = fit(1)[2]
    return save, fit(2, ckpt_path=f"{folder}/saved.ckpt")[2] - without


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="2x1")
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    def run(*what, **how):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            work = partial(measure, *what, options, folder, **how)
            return results_of(world_size(options.layout), work, 1800)[0]

    columns = ["state", "their save", "our save", "first async stall", "later async stall"]
    columns += ["their load", "our load", "extra memory, blocking", "extra memory, async"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, sizes in STATES.items():
        sides = [(False, False), (True, False), (True, True)]
        runs = [[run(*side, sizes) for side in sides] for _ in range(options.runs)]
        cells = []
        for side, part in ((0, 0), (1, 0), (2, 0), (2, 1), (0, 1), (1, 1)):
            times = [each[side][part] for each in runs]
            cells.append(f"{statistics.median(times):.3f} s ({min(times):.2f} to {max(times):.2f})")
        cells += [f"{run(*side, sizes, measure_memory=True):.2f} shares" for side in sides[1:]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
