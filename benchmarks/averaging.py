"""What `EMAWeightAveraging` costs a rank: python -m benchmarks.averaging --help"""

import argparse
import statistics
from functools import partial

import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.features import SIZES
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.measure import WARM_UP, Stopwatch
from benchmarks.memory import PeakMemory
from benchmarks.turns import Turns


def fit(side, options, averages, measures_memory):
    """Return the peak from before the model is built, or else the median step."""
    memory = PeakMemory("cpu") if measures_memory else None
    if memory:
        memory.reset()
    sizes, watch = SIZES[options.size], Stopwatch(Turns())
    callbacks = [EMAWeightAveraging(), watch] if averages else [watch]
    own = {"resident_bytes": 0} if side != "taught" else None  # Spare memory would hide the rest.
    trainer, model = build(
        side, options.layout, "cpu", sizes, own, max_epochs=1, callbacks=callbacks
    )
    steps = 2 if memory else WARM_UP + options.steps
    trainer.fit(model, own_batches(sizes, options.layout, steps))
    return memory.read() if memory else statistics.median(watch.times[WARM_UP:])


def cell(side, options, averages):
    runs = (partial(fit, side, options, averages, memory) for memory in (True, False))
    try:
        peak, step = (max(results_of(world_size(options.layout), run)) for run in runs)
    except RuntimeError as error:
        return f"fails: {str(error).strip().splitlines()[-1]}"
    return f"{peak / 1e6:.0f} MB, {step * 1e3:.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", default=["fsdp2", "taught"])
    parser.add_argument("--layout", default="2x1", help="data-parallel x tensor-parallel ranks")
    parser.add_argument("--size", choices=SIZES, default="large")
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    use_equal_conditions()
    torch.set_num_threads(1)  # A rank cannot be forked from a process that has a thread pool.
    print("| side | no average | EMAWeightAveraging |\n|---|---|---|")
    for side in options.sides:
        print(
            f"| {side} | {cell(side, options, False)} | {cell(side, options, True)} |", flush=True
        )


if __name__ == "__main__":
    main()
