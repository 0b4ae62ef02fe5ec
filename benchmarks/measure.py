"""One run of one side: its times, its losses, and what it sends."""

import contextlib
import os
import re
import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from benchmarks.bare import DeepSpeedLoop, Floor
from benchmarks.contenders import build, own_batches, world_size
from benchmarks.models import GENERATED

os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each start and stop.
WARM_UP = 3
BARE = {"deepspeed": DeepSpeedLoop, "floor": Floor}


def sent_bytes():
    """By all ranks on this node, over the device that gloo uses."""
    pattern = rf"{os.environ['GLOO_SOCKET_IFNAME']}:(?:\s*\d+\s){{8}}\s*(\d+)"
    return int(re.search(pattern, Path("/proc/self/net/dev").read_text())[1])


@contextlib.contextmanager
def counting(found):
    """This rank's collectives and sends by name, and the bytes that its node sends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        before = sent_bytes()
        yield
        found["bytes"] = sent_bytes() - before
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    found["calls"] = [name for name in names if "recv" not in name]


class Stopwatch(Callback):
    """Times each batch from the end of the one before, so that the loop's own work counts."""

    def __init__(self, on_warm=lambda: None):
        self.ends, self.losses, self.scheduler, self._on_warm = [], [], {}, on_warm
        self.first_end = None
        self._stack, self.counted_batch = contextlib.ExitStack(), None

    def tick(self, loss=None):
        if loss is not None:
            self.losses.append(loss.item())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._stack.close()
        self.ends.append(time.perf_counter())
        self.first_end = self.first_end or self.ends[0]
        if len(self.ends) == WARM_UP:
            self._on_warm()
        if len(self.ends) == self.counted_batch:
            self._stack.enter_context(counting(self.scheduler))

    def median(self):
        ends, self.ends = self.ends[WARM_UP - 1 : self.counted_batch], []
        self.counted_batch, self._on_warm = None, lambda: None
        return statistics.median(b - a for a, b in pairwise(ends))

    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        self.tick(outputs["loss"])

    def on_validation_batch_end(self, *_):
        self.tick()

    on_predict_batch_end = on_validation_batch_end


def measure(side, layout, sizes, options, memory=None):
    """With `memory`, only the training steps run, and the result is their peak."""
    options.enter_node()
    started = time.perf_counter()
    watch = Stopwatch(memory.reset if memory else lambda: None)
    steps = WARM_UP + (2 if memory else options.steps)
    watch.counted_batch = None if memory else steps
    loaders = [own_batches(sizes, layout, count) for count in (steps + 1, steps, steps)]
    if side in BARE:
        loop = BARE[side](layout, options.accelerator, sizes)

        def run(step, loader, training=False):
            dist.barrier()  # or the floor's first rank would have the cores to itself
            with torch.set_grad_enabled(training):
                for batch in loader:
                    result = step(batch.to(loop.device))
                    watch.tick(result if training else None)

        train = lambda loader: run(loop.train, loader, training=True)  # noqa: E731
        tasks = [train, *(lambda x, step=s: run(step, x) for s in (loop.validate, loop.generate))]
    else:
        trainer, model = build(
            side,
            layout,
            options.accelerator,
            sizes,
            options.strategy,
            max_epochs=1,
            callbacks=watch,
        )
        tasks = [
            lambda loader: trainer.fit(model, loader),
            lambda loader: trainer.validate(model, loader, verbose=False),
            lambda loader: trainer.predict(model, loader, return_predictions=False),
        ]
    times = []
    for task, loader in zip(
        tasks[: 1 if memory or options.training_only else 3], loaders, strict=False
    ):
        task(loader)
        times.append(watch.median())
    if memory:
        return memory.read()
    return {
        "times": [*times[:2], *(seconds / GENERATED for seconds in times[2:])],
        "start-up": watch.first_end - started,  # to the end of the first step
        "losses": watch.losses,
        "calls": len(watch.scheduler["calls"]),
        "bytes": watch.scheduler["bytes"] / world_size(layout) * (2 if options.delay else 1),
    }
