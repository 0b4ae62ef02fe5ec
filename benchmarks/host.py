"""The host's time for one block: python -m benchmarks.host

The tensors are tiny, so all the time is Python and dispatch. It is the CPU time of a rank's main
thread, which leaves out the waits. A deep and a shallow model differ only in their blocks.
"""

import argparse
import time
from functools import partial

import torch

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.launch import use_equal_conditions
from benchmarks.measure import WARM_UP, Stopwatch
from benchmarks.models import MODELS
from benchmarks.turns import BATCHES_PER_TURN, in_turns, summary

TINY = {"width": 16, "vocabulary": 32, "heads": 2, "tokens": 4}
SHALLOW, DEEP = 6, 30


def step_times(side, layout, sizes, count, turns):
    watch = Stopwatch(turns, time.thread_time)
    trainer, model = build(side, layout, "cpu", sizes, max_epochs=1, callbacks=watch)
    trainer.fit(model, own_batches(sizes, layout, WARM_UP + count * BATCHES_PER_TURN))
    return watch.by_turn()


def block_times(model, layout, options):
    """For each side, the time of a block in each turn."""
    works = [
        partial(step_times, side, layout, MODELS[model] | TINY | {"layers": layers}, options.turns)
        for side in options.sides
        for layers in (SHALLOW, DEEP)
    ]
    steps = torch.tensor(in_turns(world_size(layout), works)).mean(1)  # over the ranks
    return (steps[1::2] - steps[::2]) / (DEEP - SHALLOW)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small", "hf"])
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2"])
    parser.add_argument("--sides", nargs="+", default=["taught", "expert", "fsdp2", "zero3"])
    parser.add_argument("--turns", type=int, default=8)
    options = parser.parse_args()
    use_equal_conditions()
    print(f"| model | layout | {' | '.join(options.sides)} |\n{'|---' * (2 + len(options.sides))}|")
    for model in options.models:
        for layout in options.layouts:
            times = block_times(model, layout, options)
            cells = [
                f"{own.median() * 1e3:.1f} ms, {summary((own / times[0]).tolist())}"
                for own in times
            ]
            print(f"| {model} | {layout} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
