"""This checkout beside another one: python -m benchmarks.versus OTHER_CHECKOUT --help

Both jobs are alive at once and take turns of a few batches, so a change in the machine's speed
hits both alike.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from lightning.pytorch import Callback

from benchmarks.launch import results_of

WARM_TURNS, BATCHES_PER_TURN = 3, 3
TASKS = ("training step", "validation batch", "generation")


class Turns(Callback):
    """Times each turn of one job, and waits while the other job has its turn."""

    def __init__(self, barrier, goes_first):
        self.barrier, self.goes_first = barrier, goes_first
        self.times, self.batches, self.started = [], 0, 0.0

    def on_train_batch_start(self, *_):
        if self.batches % BATCHES_PER_TURN == 0:
            self.barrier.wait()
            if not self.goes_first:
                self.barrier.wait()
            self.started = time.perf_counter()

    def on_train_batch_end(self, *_):
        self.batches += 1
        if self.batches % BATCHES_PER_TURN == 0:
            self.times.append((time.perf_counter() - self.started) / BATCHES_PER_TURN)
            if self.goes_first:
                self.barrier.wait()

    on_validation_batch_start = on_predict_batch_start = on_train_batch_start
    on_validation_batch_end = on_predict_batch_end = on_train_batch_end


def run_rank(checkout, turns, case, options):
    """The times of this rank's turns, for each task."""
    sys.path.insert(0, str(checkout))
    from benchmarks.contenders import build, own_batches
    from benchmarks.models import MODELS

    assert Path(sys.modules["lightning_sharded"].__file__).is_relative_to(checkout)
    model, layout, engine = case
    sizes = MODELS[model]
    trainer, module = build(engine, layout, "cpu", sizes, max_epochs=1, callbacks=turns)
    loader = own_batches(sizes, layout, (WARM_TURNS + options.turns) * BATCHES_PER_TURN)
    tasks = [
        trainer.fit,
        partial(trainer.validate, verbose=False),
        partial(trainer.predict, return_predictions=False),
    ]
    results = []
    for task in tasks[: 1 if options.training_only else None]:
        task(module, loader)
        results.append(turns.times[WARM_TURNS:])
        turns.times = []
    return results


def compare(case, options):
    dp, tp = map(int, case[1].split("x"))
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2 * dp * tp, timeout=300)
    results = []
    for checkout in (options.other.resolve(), Path(__file__).resolve().parents[1]):
        work = partial(run_rank, checkout, Turns(barrier, not results), case, options)
        results.append(queue := context.SimpleQueue())
        context.Process(target=run_job, args=(queue, dp * tp, work)).start()
    cells = []
    for other, own in zip(*(queue.get() for queue in results), strict=True):
        ratios = [b / a for a, b in zip(other, own, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        before, after = (statistics.median(times) * 1e3 for times in (other, own))
        cells.append(f"{before:.1f} to {after:.1f} ms, {middle:.3f} ({low:.2f} to {high:.2f})")
    print(f"| {' | '.join([*case, *cells])} |", flush=True)


def run_job(queue, ranks, work):
    result = []
    try:
        result = results_of(ranks, work, 1800)[0]
    finally:
        queue.put(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder that holds lightning_sharded/")
    parser.add_argument("--models", nargs="+", default=["small"])
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2", "2x2"])
    parser.add_argument("--engines", nargs="+", default=["fsdp2"])
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--training-only", action="store_true")
    options = parser.parse_args()
    columns = ["model", "layout", "engine", *TASKS[: 1 if options.training_only else None]]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in itertools.product(options.models, options.layouts, options.engines):
        compare(case, options)


if __name__ == "__main__":
    main()
