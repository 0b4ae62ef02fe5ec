"""How much of the traffic hides behind arithmetic: python -m benchmarks.overlap

The ranks share a network namespace whose loopback device has a rate limit. Each side gets the rate
at which its own transfers take half as long as its step does with no limit. What the limit adds to
a step was not hidden. Needs root and iproute2.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import time

import torch.distributed as dist
from lightning.pytorch import Callback

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.measure import sent_bytes
from benchmarks.models import MODELS
from benchmarks.network import CLONE_NEWNET

# Many tokens on narrow weights, so that moving the bytes takes little of the two cores.
SIZES = MODELS["small"] | {"width": 96, "vocabulary": 512, "layers": 16, "tokens": 384}
WARM_UP, SHARE_OF_TRANSFERS, NO_LIMIT = 4, 0.5, 10**10


def limit_rate(bytes_per_second):
    # The bucket holds a few packets, so an idle link saves up next to nothing.
    limit = ["tbf", "rate", f"{int(bytes_per_second)}bps", "burst", "20kb", "limit", "100mb"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *limit], check=True)


class Throttle(Callback):
    """After the warm-up, steps with and without the limit take turns."""

    def __init__(self):
        self.free, self.limited, self.transfers = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.is_limited = batch_idx >= WARM_UP and batch_idx % 2 == 0
        if self.is_limited:
            self.transfers.append(SHARE_OF_TRANSFERS * self.free[-1])
        if trainer.is_global_zero:
            limit_rate(self.sent / self.transfers[-1] if self.is_limited else NO_LIMIT)
        dist.barrier()
        self.started, self.before = time.perf_counter(), sent_bytes()

    def on_train_batch_end(self, *_):
        dist.barrier()
        (self.limited if self.is_limited else self.free).append(time.perf_counter() - self.started)
        self.sent = sent_bytes() - self.before

    def hidden_shares(self):
        """Each limited step is compared with the free ones on both sides of it."""
        free = self.free[WARM_UP - 1 :]
        steps = zip(self.limited, self.transfers, free, free[1:], strict=False)
        return [1 - (own - (a + b) / 2) / transfers for own, transfers, a, b in steps]


def measure(side, layout, sizes, pairs):
    def work():
        throttle = Throttle()
        trainer, model = build(side, layout, "cpu", sizes, max_epochs=1, callbacks=throttle)
        trainer.fit(model, own_batches(sizes, layout, WARM_UP + 2 * pairs))
        return throttle.hidden_shares(), statistics.median(throttle.free), throttle.sent

    return results_of(world_size(layout), work, 900)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2"])
    parser.add_argument("--sides", nargs="+", default=["taught", "expert", "fsdp2", "zero3"])
    parser.add_argument("--pairs", type=int, default=9, help="of a limited and a free step")
    options = parser.parse_args()
    use_equal_conditions()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise SystemExit(f"No network namespace: {os.strerror(ctypes.get_errno())}. Run as root.")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
    print("| layout | side | free step | sent | hidden (quartiles) |\n|---|---|---|---|---|")
    for layout in options.layouts:
        for side in options.sides:
            shares, step, sent = measure(side, layout, SIZES, options.pairs)
            low, middle, high = statistics.quantiles(shares, n=4)
            cells = f"{step * 1e3:.0f} ms | {sent / world_size(layout) / 1e6:.1f} MB"
            print(f"| {layout} | {side} | {cells} | {middle:.0%} ({low:.0%} to {high:.0%}) |")


if __name__ == "__main__":
    main()
