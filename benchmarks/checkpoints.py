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

# Each has its layout and its model. A state is the weights and two AdamW moments, in fp32.
STATES = {
    "60 MB": ("2x2", {"width": 256, "vocabulary": 3072, "heads": 4, "layers": 4, "tokens": 8}),
    "100 MB": ("2x1", {"width": 384, "vocabulary": 1024, "heads": 6, "layers": 4, "tokens": 8}),
    "1 GB": ("2x1", {"width": 768, "vocabulary": 4096, "heads": 12, "layers": 10, "tokens": 8}),
}
# Whether it is our strategy, and whether it saves in the background.
SIDES = {"theirs": (False, False), "ours": (True, False), "async": (True, True)}
COLUMNS = {
    "their first save": ("theirs", "first"),
    "their later saves": ("theirs", "later"),
    "our first save": ("ours", "first"),
    "our later saves": ("ours", "later"),
    "first async stall": ("async", "first"),
    "later async stalls": ("async", "later"),
    "their load": ("theirs", "load"),
    "our load": ("ours", "load"),
}


class Marks(Callback):
    def setup(self, *_, **__):
        self.started = time.perf_counter()

    def on_train_start(self, *_):
        self.seconds = time.perf_counter() - self.started


def measure(side, layout, sizes, options, folder, measure_memory=False):
    ours, background = SIDES[side]
    memory = PeakMemory(options.accelerator) if measure_memory else None
    path = f"{folder}/saved.ckpt"

    def fit(steps, **resume):
        marks, plugins = Marks(), [ShardedCheckpointIO(async_save=background)] if ours else []
        trainer, model = build(
            "fsdp2" if ours else "taught",
            layout,
            options.accelerator,
            sizes,
            max_steps=steps,
            callbacks=marks,
            plugins=plugins,
        )
        trainer.fit(model, own_batches(sizes, layout, 4), **resume)
        return trainer, model, marks.seconds

    trainer, model, _ = fit(1)
    if memory:
        memory.reset()
        before = memory.read()
    saves = [timed_save(trainer, path)]
    for number in range(options.later_saves):
        if background:
            trainer.strategy.load_checkpoint(path)  # waits for the save
        with torch.no_grad():  # An async save would not copy the same values again.
            next(model.parameters()).add_(1)
        saves.append(timed_save(trainer, f"{folder}/{number}.ckpt"))
    trainer.strategy.checkpoint_io.teardown()
    if memory:
        share = 3 * sum(p.to_local().nbytes for p in model.parameters())
        return (memory.read() - before) / share
    times = {"first": saves[0], "later": statistics.median(saves[1:])}
    if not background:
        del trainer, model
        # A load is what a start-up with a checkpoint takes beyond one without.
        without = fit(1)[2]
        times["load"] = fit(2, ckpt_path=path)[2] - without
    return times


def timed_save(trainer, path):
    trainer.strategy.barrier()
    started = time.perf_counter()
    trainer.save_checkpoint(path)  # It ends with a barrier, so this is the slowest rank's time.
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--layout", help="in place of each state's own")
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--later-saves", type=int, default=1, help="in each run")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    def run(side, layout, sizes, **how):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            work = partial(measure, side, layout, sizes, options, folder, **how)
            return results_of(world_size(layout), work, 1800)[0]

    columns = ["state", "layout", *COLUMNS]
    if options.memory:
        columns += ["extra memory, blocking", "extra memory, async"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.states:
        layout, sizes = STATES[name]
        layout = options.layout or layout
        runs = [{side: run(side, layout, sizes) for side in SIDES} for _ in range(options.runs)]
        cells = [name, layout]
        for side, part in COLUMNS.values():
            times = [each[side][part] for each in runs]
            cells.append(f"{statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})")
        for side in ("ours", "async") if options.memory else ():
            cells.append(f"{run(side, layout, sizes, measure_memory=True):.2f} shares")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
