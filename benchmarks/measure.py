"""One run of one side: its times, its losses, and what it sends."""

import contextlib
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from benchmarks.bare import DeepSpeedLoop, Floor
from benchmarks.contenders import build, own_batches, world_size
from benchmarks.models import GENERATED
from benchmarks.turns import BATCHES_PER_TURN

os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each start and stop.
WARM_UP = BATCHES_PER_TURN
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

    def __init__(self, turns, clock=time.perf_counter, on_warm=lambda: None):
        self.times, self.losses, self.counts = [], [], {}
        self._turns, self._clock, self._on_warm = turns, clock, on_warm
        self._stack, self.counted_batch = contextlib.ExitStack(), None
        self._started = clock()

    def tick(self, loss=None):
        if loss is not None:
            self.losses.append(loss.item())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._stack.close()
        self.times.append(self._clock() - self._started)
        if len(self.times) == WARM_UP:
            self._on_warm()
        if len(self.times) % BATCHES_PER_TURN == 0:
            self._turns.pass_on()
        if len(self.times) == self.counted_batch:
            self._stack.enter_context(counting(self.counts))
        self._started = self._clock()

    def by_turn(self):
        """The median batch of each turn after the warm-up. It also starts the next task."""
        times, self.times = self.times[WARM_UP : self.counted_batch], []
        self.counted_batch, self._on_warm = None, lambda: None
        starts = range(0, len(times), BATCHES_PER_TURN)
        return [statistics.median(times[start : start + BATCHES_PER_TURN]) for start in starts]

    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        self.tick(outputs["loss"])

    def on_validation_batch_end(self, *_):
        self.tick()

    on_predict_batch_end = on_validation_batch_end


def check_losses(jobs, tolerance=1e-3):
    """Raise unless all jobs have the same losses. A job is the results of its ranks."""
    # The peers report each rank's own loss, and we the global batch's.
    expected, *others = (torch.tensor([run["losses"] for run in job]).mean(0) for job in jobs)
    for losses in others:
        torch.testing.assert_close(losses, expected, rtol=0, atol=tolerance)


def measure(side, layout, sizes, options, turns, memory=None):
    """With `memory`, only the training steps run, and the result is their peak."""
    options.enter_node()
    watch = Stopwatch(turns, on_warm=memory.reset if memory else lambda: None)
    steps = WARM_UP + (2 if memory else options.turns * BATCHES_PER_TURN)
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
    elif side == "trl":
        from benchmarks.stock_trl import train_with_trl

        tasks = [lambda loader: train_with_trl(layout, sizes, options, len(loader), watch.tick)]
    else:
        trainer, model = build(
            side,
            layout,
            options.accelerator,
            sizes,
            options.strategy if side in ("fsdp2", "zero3") else None,
            max_epochs=1,
            callbacks=watch,
        )
        tasks = [
            lambda loader: trainer.fit(model, loader),
            lambda loader: trainer.validate(model, loader, verbose=False),
            lambda loader: trainer.predict(model, loader, return_predictions=False),
        ]
    times, start_up = [], None
    for task, loader in zip(
        tasks[: 1 if memory or options.training_only else 3], loaders, strict=False
    ):
        task(loader)
        start_up = start_up or watch.times[0]  # to the end of the first step
        times.append(watch.by_turn())
    if memory:
        return memory.read()
    return {
        "times": [*times[:2], *([each / GENERATED for each in own] for own in times[2:])],
        "start-up": start_up,
        "losses": watch.losses,
        "calls": len(watch.counts["calls"]),
        "bytes": watch.counts["bytes"] / world_size(layout) * (2 if options.delay else 1),
    }
