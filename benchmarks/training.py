"""Step time and peak memory beside ModelParallelStrategy: python -m benchmarks.training --help"""

import argparse
import statistics
import time
from functools import partial

import torch
from lightning.pytorch import Callback

from benchmarks.contenders import MODELS, batches, build, world_size
from benchmarks.launch import results_of
from benchmarks.memory import PeakMemory

WARM_UP = 4


class Stopwatch(Callback):
    def __init__(self, memory=None):
        self.ends, self.losses, self.memory = [], [], memory

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if self.memory and batch_idx == WARM_UP - 1:
            self.memory.reset()


def train(ours, layout, options, measure_memory=False):
    memory = PeakMemory(options.accelerator) if measure_memory else None
    watch, sizes = Stopwatch(memory), MODELS[options.model]
    steps = WARM_UP + (3 if measure_memory else options.steps)
    trainer, model = build(ours, layout, options.accelerator, sizes, max_epochs=1, callbacks=watch)
    trainer.fit(model, batches(sizes, layout, steps))
    times = [b - a for a, b in zip(watch.ends[WARM_UP - 1 :], watch.ends[WARM_UP:], strict=False)]
    return memory.read() if memory else (statistics.median(times), watch.losses)


def compare(layout, options):
    def run(ours, **how):
        return results_of(world_size(layout), partial(train, ours, layout, options, **how), 1800)

    pairs = []
    for _ in range(options.pairs):
        (theirs, their_losses), (ours, our_losses) = run(False)[0], run(True)[0]
        torch.testing.assert_close(our_losses, their_losses, rtol=0, atol=1e-3)
        pairs.append((theirs, ours))
    ratios = [theirs / ours for theirs, ours in pairs]
    theirs, ours = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    their_peak, our_peak = (max(run(side, measure_memory=True)) / 1e6 for side in (False, True))
    print(
        f"| {layout} | {theirs:.0f} ms | {ours:.0f} ms | {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}) | {their_peak:.0f} MB | {our_peak:.0f} MB | "
        f"{our_peak / their_peak:.2f}x |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2", "2x2"])
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pairs", type=int, default=5, help="alternating runs of each side")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    print("| layout | their step | our step | speed-up (range) | their peak | our peak | memory |")
    print("|---|---|---|---|---|---|---|")
    for layout in options.layouts:
        compare(layout, options)


if __name__ == "__main__":
    main()
