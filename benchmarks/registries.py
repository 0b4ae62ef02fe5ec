"""Training after a validation on another route, and the state that a rank holds, at 2x1."""

import statistics
import time

import torch
from lightning.pytorch import Callback
from torch import nn

from benchmarks.bare import DeepSpeedLoop
from benchmarks.contenders import build, own_batches
from benchmarks.launch import results_of
from benchmarks.measure import counting
from benchmarks.models import MODELS

SIZES, LAYOUT, PERIOD, ROUNDS = MODELS["small"], "2x1", 4, 5


def other_route(net, validate):
    blocks = net.layers
    net.layers = nn.ModuleList(blocks[::-2])
    try:
        return validate()
    finally:
        net.layers = blocks


class Steps(Callback):
    """Calls are counted in the last round. The others are timed, but for the first."""

    def __init__(self):
        self.times, self.calls = [], []

    def on_train_batch_start(self, *_):
        self._found, self._counter = {}, None
        if len(self.times) >= PERIOD * (ROUNDS - 1):
            self._counter = counting(self._found)
            self._counter.__enter__()
        self._started = time.perf_counter()

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter() - self._started)
        if self._counter:
            self._counter.__exit__(None, None, None)
            self.calls.append(len(self._found["calls"]))

    def cells(self):
        timed = self.times[PERIOD:-PERIOD]
        medians = [statistics.median(timed[step::PERIOD]) for step in range(PERIOD)]
        return [f"{n} in {t * 1e3:.0f} ms" for n, t in zip(self.calls, medians, strict=True)]


def stock():
    loop, steps = DeepSpeedLoop(LAYOUT, "cpu", SIZES), Steps()
    for number, batch in enumerate(own_batches(SIZES, LAYOUT, PERIOD * ROUNDS)):
        steps.on_train_batch_start()
        loop.train(batch)
        steps.on_train_batch_end()
        if number % PERIOD == PERIOD - 1:
            with torch.no_grad():
                other_route(loop.model.net, lambda batch=batch: loop.validate(batch))
    return steps.cells()


def ours():
    steps = Steps()
    options = {"max_epochs": 1, "callbacks": steps, "val_check_interval": PERIOD}
    trainer, model = build("zero3", LAYOUT, "cpu", SIZES, **options)
    model.validation_step = lambda batch: other_route(model.net, lambda: model.loss(batch))
    trainer.fit(model, own_batches(SIZES, LAYOUT, PERIOD * ROUNDS), own_batches(SIZES, LAYOUT, 1))
    return steps.cells()


def state_over_ideal(engine, layout):
    """By the storages behind parameters, gradients and optimizer state, so padding counts."""
    trainer, model = build(engine, layout, "cpu", SIZES, max_epochs=1)
    found = []

    def measure(*_):
        parameters = list(model.parameters())
        moments = [
            v for own in trainer.optimizers[0].state.values() for v in own.values() if v.ndim
        ]
        storages = {
            t.to_local().untyped_storage()
            for t in (*parameters, *(p.grad for p in parameters), *moments)
        }
        ideal = 4 * sum(p.numel() * p.element_size() for p in parameters) / trainer.world_size
        found.append(sum(storage.nbytes() for storage in storages) / ideal)

    model.on_train_batch_end = measure
    trainer.fit(model, own_batches(SIZES, layout, 2))
    return max(found)


if __name__ == "__main__":
    print("| calls after a validation | step 1 | step 2 | step 3 | step 4 |\n|---|---|---|---|---|")
    for name, work in (("stock DeepSpeed", stock), ("zero3", ours)):
        print(f"| {name} | {' | '.join(results_of(2, work, 600)[0])} |", flush=True)
    for engine in ("fsdp2", "zero3"):
        for layout, ranks in (("2x1", 2), ("3x1", 3), ("2x2", 4)):
            worst = max(results_of(ranks, lambda e=engine, x=layout: state_over_ideal(e, x)))
            print(f"{engine} at {layout}: state is {worst:.3f} of the ideal share")
