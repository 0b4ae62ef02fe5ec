"""The host's time for one block: python -m benchmarks.host

The tensors are tiny, so all the time is Python and dispatch. It is the CPU time of a rank's main
thread, which leaves out the waits. A deep and a shallow model differ only in their blocks.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise

from lightning.pytorch import Callback

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.models import MODELS

TINY = {"width": 16, "vocabulary": 32, "heads": 2, "tokens": 4}
SHALLOW, DEEP, WARM_UP, STEPS = 6, 30, 4, 8


class HostClock(Callback):
    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, *_):
        self.ends.append(time.thread_time())


def step_time(side, layout, sizes):
    clock = HostClock()
    trainer, model = build(side, layout, "cpu", sizes, max_epochs=1, callbacks=clock)
    trainer.fit(model, own_batches(sizes, layout, WARM_UP + STEPS))
    return statistics.median(b - a for a, b in pairwise(clock.ends[WARM_UP:]))


def block_time(side, layout, model):
    times = []
    for layers in (SHALLOW, DEEP):
        work = partial(step_time, side, layout, MODELS[model] | TINY | {"layers": layers})
        times.append(statistics.mean(results_of(world_size(layout), work, 600)))
    return (times[1] - times[0]) / (DEEP - SHALLOW)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small", "hf"])
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2"])
    parser.add_argument("--sides", nargs="+", default=["taught", "expert", "fsdp2", "zero3"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    use_equal_conditions()
    print(f"| model | layout | {' | '.join(options.sides)} |\n{'|---' * (2 + len(options.sides))}|")
    for model in options.models:
        for layout in options.layouts:
            rounds = [
                [block_time(side, layout, model) for side in options.sides]
                for _ in range(options.rounds)
            ]
            cells = []
            for index in range(len(options.sides)):
                own = statistics.median(times[index] for times in rounds)
                ratio = statistics.median(times[index] / times[0] for times in rounds)
                cells.append(f"{own * 1e3:.2f} ms, {ratio:.2f}")
            print(f"| {model} | {layout} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
