"""What `memory_limit` costs, beside torch's checkpointing: `python -m benchmarks.memory_limit`.

The limit lies halfway between the peak with every block recomputed and the peak with none.
"""

import argparse
import statistics
import time
from functools import partial

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from benchmarks.contenders import build, own_batches, world_size
from benchmarks.context import peak_bytes
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.measure import WARM_UP, Stopwatch, check_losses
from benchmarks.turns import BATCHES_PER_TURN, in_turns, summary


def fit(options, side, setting, steps, callbacks=()):
    """For the peer, `setting` is the number of blocks that are recomputed."""
    sizes = {"width": options.width, "layers": options.layers, "tokens": options.tokens}
    sizes |= {"vocabulary": 2048, "heads": options.width // 64, "hugging_face": True}
    strategy = None if side == "taught" else setting
    trainer, model = build(
        side, options.layout, "cpu", sizes, strategy, max_epochs=1, callbacks=list(callbacks)
    )
    for index in range(setting if side == "taught" else 0):
        model.blocks()[index] = checkpoint_wrapper(model.blocks()[index])
    trainer.fit(model, own_batches(sizes, options.layout, steps))


def peak(options, side, setting):
    """Of torch's allocations, from before the model is built to the end of the third step."""
    run = partial(fit, options, side, setting, 3)
    return max(results_of(world_size(options.layout), partial(peak_bytes, run)))


def timed(options, side, setting, turns):
    watch = Stopwatch(turns, time.process_time if options.cpu_time else time.perf_counter)
    fit(options, side, setting, WARM_UP + options.turns * BATCHES_PER_TURN, [watch])
    return {"times": watch.by_turn(), "losses": watch.losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="2x1")
    parser.add_argument("--engine", default="fsdp2")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other load")
    for name, default in {"width": 256, "layers": 8, "tokens": 512, "turns": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    use_equal_conditions()
    ours = options.engine
    sides = {
        "ours, none": (ours, {"resident_bytes": 0}),
        "ours, all": (ours, {"resident_bytes": 0, "activation_checkpointing": True}),
        "peer, none": ("taught", 0),
        "peer, all": ("taught", options.layers),
        "peer, half": ("taught", options.layers // 2),
    }
    peaks = {name: peak(options, *side) for name, side in sides.items()}
    limit = (peaks["ours, none"] + peaks["ours, all"]) // 2
    sides["ours, auto"] = ours, {"activation_checkpointing": "auto", "memory_limit": limit}
    peaks["ours, auto"] = peak(options, *sides["ours, auto"])
    print(f"memory_limit={limit / 1e6:.0f}MB", peaks, flush=True)
    works = [partial(timed, options, *side) for side in sides.values()]
    jobs = in_turns(world_size(options.layout), works)
    check_losses(jobs)
    times = {name: job[0]["times"] for name, job in zip(sides, jobs, strict=True)}
    print("| Recomputed | Peak | Step | Share of full recomputation's extra time |")
    for name in sorted(sides):
        side = name.partition(",")[0]
        turns = zip(times[name], times[f"{side}, none"], times[f"{side}, all"], strict=True)
        share = summary([(own - none) / (full - none) for own, none, full in turns])
        step = 1000 * statistics.median(times[name])
        print(f"| {name} | {peaks[name] / 1e6:.0f} MB | {step:.0f} ms | {share} |")


if __name__ == "__main__":
    main()
