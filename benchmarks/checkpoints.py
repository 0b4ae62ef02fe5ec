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
# The options of their strategy, or of our plugin.
SIDES = {
    "their folder": {"save_distributed_checkpoint": True},
    "their file": {"save_distributed_checkpoint": False},
    "our folder": {"single_file": False},
    "our file": {},
    "async folder": {"single_file": False, "async_save": True},
    "async file": {"async_save": True},
}
# A load is what a start-up with a checkpoint takes beyond one without.
COLUMNS = {"first save": "first", "later saves": "later", "load": "load", "whole resume": "resume"}


class Marks(Callback):
    def setup(self, *_, **__):
        self.started = time.perf_counter()

    def on_train_start(self, *_):
        self.seconds = time.perf_counter() - self.started


def fit(side, layout, sizes, options, ckpt_path=None):
    """Return the Trainer after one step, or after its resume from that step."""
    ours = not side.startswith("their")
    plugins = [ShardedCheckpointIO(**SIDES[side])] if ours else []
    trainer, model = build(
        "fsdp2" if ours else "taught",
        layout,
        options.accelerator,
        sizes,
        {} if ours else SIDES[side],
        max_steps=2 if ckpt_path else 1,
        callbacks=Marks(),
        plugins=plugins,
    )
    trainer.fit(model, own_batches(sizes, layout, 4), ckpt_path=ckpt_path)
    return trainer


def start_up_time(trainer):
    return next(each.seconds for each in trainer.callbacks if isinstance(each, Marks))


def measure_saves(side, layout, sizes, options, folder, measure_memory=False):
    memory = PeakMemory(options.accelerator) if measure_memory else None
    trainer = fit(side, layout, sizes, options)
    parameters, path = list(trainer.lightning_module.parameters()), f"{folder}/saved.ckpt"
    if memory:
        memory.reset()
        before = memory.read()
    saves = [timed_save(trainer, path)]
    for number in range(options.later_saves):
        if side.startswith("async"):
            trainer.strategy.load_checkpoint(path)  # waits for the save
        with torch.no_grad():  # An async save would not copy the same values again.
            parameters[0].add_(1)
        saves.append(timed_save(trainer, f"{folder}/again{number}.ckpt"))
    trainer.strategy.checkpoint_io.teardown()
    if memory:
        return (memory.read() - before) / (
            3 * sum(getattr(p, "to_local", p.detach)().nbytes for p in parameters)
        )
    later = statistics.median(saves[1:])
    return {"first": saves[0], "later": later, "start-up": start_up_time(trainer)}


def measure_resume(side, layout, sizes, options, folder):
    return start_up_time(fit(side, layout, sizes, options, f"{folder}/saved.ckpt"))


def timed_save(trainer, path):
    trainer.strategy.barrier()
    started = time.perf_counter()
    trainer.save_checkpoint(path)  # It ends with a barrier, so this is the slowest rank's time.
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--layout", help="in place of each state's own")
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--later-saves", type=int, default=1, help="in each run")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    def in_new_ranks(measure, side, layout, sizes, folder, **how):
        work = partial(measure, side, layout, sizes, options, folder, **how)
        return results_of(world_size(layout), work, 1800)[0]

    def run(side, layout, sizes, **how):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            found = in_new_ranks(measure_saves, side, layout, sizes, folder, **how)
            if not side.startswith("async") and not how:
                # In the same ranks, a side would gain by the memory that its earlier fit left.
                found["resume"] = in_new_ranks(measure_resume, side, layout, sizes, folder)
                found["load"] = found["resume"] - found["start-up"]
            return found

    columns = ["state", "layout", "side", *COLUMNS, *["extra memory"] * options.memory]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.states:
        layout, sizes = STATES[name]
        layout = options.layout or layout
        runs = [{s: run(s, layout, sizes) for s in options.sides} for _ in range(options.runs)]
        for side in options.sides:
            cells = [name, layout, side]
            for part in COLUMNS.values():
                times = [each[side][part] for each in runs if part in each[side]]
                spread = (
                    times
                    and f"{statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})"
                )
                cells.append(spread or "")
            if options.memory:
                cells.append(f"{run(side, layout, sizes, measure_memory=True):.2f} shares")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
