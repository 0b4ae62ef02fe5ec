"""The bytes that a rank sends for one optimizer step: python -m benchmarks.traffic

Beside them stands the least that the layout needs: each weight gathered once, each gradient
reduce-scattered once, and that shard summed once over the replicas.
"""

import argparse
from functools import partial

import torch.distributed as dist
from lightning.pytorch import Callback

from benchmarks.contenders import build, own_batches, sizes_of, world_size
from benchmarks.launch import results_of
from benchmarks.measure import sent_bytes
from benchmarks.models import MODELS, SEQUENCES_PER_RANK

SIZES, WINDOWS = MODELS["small"], 4
AMPLE = {"resident_bytes": "1GB"}
CASES = [
    ("2x1", {"resident_bytes": 0}),
    ("2x1", {}),
    ("2x1", AMPLE),
    ("2x2", {}),
    ("2x2", AMPLE),
    ("4x1", {"replicate_size": 2}),
    ("4x1", {"replicate_size": 2} | AMPLE),
]


class Meter(Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_end(self, *_):
        dist.barrier()
        self.readings.append(sent_bytes())
        dist.barrier()


def sent_in_a_window(side, layout, strategy, window):
    meter = Meter()
    options = {"max_epochs": 1, "callbacks": meter, "accumulate_grad_batches": window}
    trainer, model = build(side, layout, "cpu", SIZES, strategy, **options)
    model_bytes = sum(p.nbytes for p in model.parameters())
    trainer.fit(model, own_batches(SIZES, layout, WINDOWS * window))
    sent = (meter.readings[-1] - meter.readings[-1 - window]) / world_size(layout)
    return sent, model_bytes


def least_bytes(model_bytes, layout, replicas, window):
    dp, tp = sizes_of(layout)
    shards, part = dp // replicas, model_bytes / tp
    sharding = 2 * part * (shards - 1) / shards + 2 * part / shards * (replicas - 1) / replicas
    # One sum for each half of a block in each direction, and one for each end of the model.
    activation = 4 * SEQUENCES_PER_RANK * SIZES["tokens"] * SIZES["width"]
    sums = (4 * SIZES["layers"] + 2) * window
    return sharding + sums * activation * 2 * (tp - 1) / tp


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", default=["taught", "expert", "fsdp2", "zero3"])
    parser.add_argument("--window", type=int, default=4, help="micro-batches")
    options = parser.parse_args()
    columns = ["layout", "options", *options.sides, "least"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for layout, strategy in CASES:
        cells = []
        for side in options.sides:
            if strategy and side in ("taught", "expert"):
                cells.append("")
                continue
            work = partial(sent_in_a_window, side, layout, strategy, options.window)
            sent, model_bytes = results_of(world_size(layout), work, 600)[0]
            cells.append(f"{sent / 1e6:.1f} MB")
        least = least_bytes(model_bytes, layout, strategy.get("replicate_size", 1), options.window)
        given = ", ".join(f"{name}={value}" for name, value in strategy.items())
        print(f"| {layout} | {given} | {' | '.join(cells)} | {least / 1e6:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
