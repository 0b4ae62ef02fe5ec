"""Each feature's speed beside stock Lightning: python -m benchmarks.features --help

A cell is the median of the peer's time over ours, so above 1 we are faster. It is a dash where
the peer cannot run, and empty where the row does not apply. Times and causes go to stderr.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import constants

from benchmarks import commands, workloads
from benchmarks.contenders import sizes_of, world_size
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.loops import Job
from benchmarks.measure import WARM_UP, check_losses
from benchmarks.turns import BATCHES_PER_TURN, Turns, in_turns

SIZES = {
    "small": {"width": 96, "vocabulary": 1024, "heads": 4, "layers": 3, "tokens": 48},
    "large": {"width": 512, "vocabulary": 4096, "heads": 8, "layers": 5, "tokens": 160},
}
TURNS = {"small": 7, "large": 3}
INTERFACES = ("Trainer", "Fabric", "command")


def in_new_ranks(job, **how):
    return results_of(world_size(job.layout), partial(job.run, Turns(), **how), 600)


def time_steps(jobs, turns, runs):
    """Return each job's times. This and the functions below also check the jobs' losses."""
    steps = WARM_UP + turns * BATCHES_PER_TURN
    results = in_turns(world_size(jobs[0].layout), [partial(job.run, steps=steps) for job in jobs])
    check_losses(results, jobs[0].workload.tolerance)
    return [ranks[0]["times"] for ranks in results]


def time_runs(run, jobs, runs):
    """The jobs alternate, and a run's time is that of its slowest rank."""
    rounds = [[run(job) for job in jobs] for _ in range(runs)]
    for results in rounds:
        check_losses(results)
    by_job = zip(*rounds, strict=True)
    return [[max(rank["first"] for rank in ranks) for ranks in own] for own in by_job]


def time_start_up(jobs, turns, runs):
    return time_runs(commands.fit if jobs[0].interface == "command" else in_new_ranks, jobs, runs)


def time_resume(jobs, turns, runs):
    for job in jobs:
        in_new_ranks(job, save=True)
    return time_runs(partial(in_new_ranks, resume=True), jobs, runs)


def time_export(jobs, turns, runs):
    for job in jobs:
        # Lightning's command needs the key "model", which its ModelParallelStrategy does not
        # write under a Trainer. So Fabric writes the peer's weights and moments.
        writer = "Trainer" if job.side == "ours" else "Fabric"
        in_new_ranks(replace(job, interface=writer), save=True)
    return time_runs(commands.export, jobs, runs)


@dataclass
class Row:
    workload: type[workloads.Workload] = workloads.Workload
    time: Callable = time_steps
    interfaces: tuple[str, ...] = ("Trainer", "Fabric")
    peer: str = "taught"


ROWS = {
    "start-up": Row(time=time_start_up, interfaces=INTERFACES),
    "sgd": Row(workloads.WithSGD),
    "adafactor": Row(workloads.WithAdafactor),
    "lion": Row(workloads.WithLion),
    "grad-norms": Row(workloads.GradientNorms),
    "bf16-mixed": Row(workloads.MixedPrecision),
    "qlora": Row(workloads.QLoRA, peer="ddp"),
    "experts": Row(workloads.Experts),
    "vision": Row(workloads.Vision),
    "generation": Row(workloads.Generation),
    "resume": Row(time=time_resume),
    "export": Row(time=time_export, interfaces=("command",)),
}


def peer_of(row, options):
    if sizes_of(options.layout)[1] > 1 or "command" in row.interfaces:
        return "taught"  # DDP splits nothing, and has no shards to export.
    return options.peer or row.peer


def cell(name, interface, size, options):
    row, label = ROWS[name], f"{name}, {interface} {size}"
    if interface not in row.interfaces:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        ours = Job("ours", interface, row.workload, options.layout, SIZES[size], Path(folder))
        peer = replace(ours, side=peer_of(row, options))
        results_of(1, partial(row.workload.prepare, ours.sizes, ours.folder))
        try:
            times = row.time([peer, ours], options.turns or TURNS[size], options.runs)
        except (RuntimeError, AssertionError) as error:
            # One side's failure ends the other too, so only a run alone shows whose it is.
            try:
                row.time([peer], 0, 1)
            except RuntimeError as cause:
                last_line = str(cause).strip().splitlines()[-1]
                print(f"{label}: the peer cannot run: {last_line}", file=sys.stderr)
                return "-"
            print(f"{label}: our side failed, or the losses differ:\n{error}", file=sys.stderr)
            return "failed"
    theirs, own = (f"{statistics.median(each) * 1e3:.0f} ms" for each in times)
    print(f"{label}: {peer.side} {theirs}, ours {own}", file=sys.stderr)
    return f"{statistics.median(a / b for a, b in zip(*times, strict=True)):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--layout", default="2x1", help="data-parallel x tensor-parallel ranks")
    parser.add_argument("--peer", choices=("taught", "ddp"), help="for the rows with no command")
    parser.add_argument("--turns", type=int, help=f"of three batches, in place of {TURNS}")
    parser.add_argument("--runs", type=int, default=2, help="of a start-up, resume or export")
    options = parser.parse_args()
    use_equal_conditions()
    torch.set_num_threads(1)  # A rank cannot be forked from a process that has a thread pool.
    constants.HF_HUB_OFFLINE = True  # or bitsandbytes would look for kernels on the hub
    transformers.logging.disable_progress_bar()
    columns = [(interface, size) for interface in options.interfaces for size in options.sizes]
    header = ["row", "peer", *map(" ".join, columns)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    failed = False
    for name in options.rows:
        cells = [cell(name, *column, options) for column in columns]
        failed |= "failed" in cells
        if any(cells):
            print(f"| {name} | {peer_of(ROWS[name], options)} | {' | '.join(cells)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
