"""Our engines beside their peers: python -m benchmarks.training --help"""

import argparse
import contextlib
import json
import statistics
from functools import partial

from benchmarks.contenders import sizes_of, world_size
from benchmarks.launch import results_of, use_equal_conditions
from benchmarks.measure import check_losses, measure
from benchmarks.memory import PeakMemory
from benchmarks.models import MODELS
from benchmarks.network import two_nodes
from benchmarks.turns import Turns, in_turns, summary

SIDES = ("taught", "expert", "deepspeed", "fsdp2", "zero3", "floor")
TASKS = ("training step", "validation batch", "generated token")


def compare(model, layout, options):
    """Each ratio is of two turns in one round, the first side's time over this one's."""
    sizes, ranks = MODELS[model] | options.sizes, world_size(layout)
    works = [partial(measure, side, layout, sizes, options) for side in options.sides]
    jobs = dict(zip(options.sides, in_turns(ranks, works), strict=True))
    runs = {side: job[0] for side, job in jobs.items()}
    check_losses(job for side, job in jobs.items() if side != "floor")
    ratios = {}
    for side, run in runs.items():
        cells = []
        for task, own in enumerate(run["times"]):
            first = runs[options.sides[0]]["times"][task]
            ratios[side, task] = [a / b for a, b in zip(first, own, strict=True)]
            cells.append(f"{statistics.median(own) * 1e3:.1f} ms, {summary(ratios[side, task])}")
        cells += [""] * (len(TASKS) - len(cells))
        cells += [str(run["calls"]), f"{run['bytes'] / 1e6:.1f} MB", f"{run['start-up']:.1f} s"]
        if options.memory:

            def peak(side=side):
                return measure(
                    side, layout, sizes, options, Turns(), PeakMemory(options.accelerator)
                )

            cells.append(f"{max(results_of(ranks, peak, 1800)) / 1e6:.0f} MB")
        print(f"| {model} | {layout} | {side} | {' | '.join(cells)} |", flush=True)
    return ratios


def plot(results, options):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(TASKS), figsize=(12, 3.5), layout="constrained")
    sides = [side for side in options.sides[1:] if side != "floor"]
    for task, panel in enumerate(panels[: 1 if options.training_only else None]):
        for position, side in enumerate(sides):
            gains = [ratios[side, task] for ratios in results.values()]
            quartiles = [statistics.quantiles(each, n=4, method="inclusive") for each in gains]
            medians = [middle for _, middle, _ in quartiles]
            spread = [[abs(each[end] - each[1]) for each in quartiles] for end in (0, 2)]
            places = [x + 0.8 * (position + 0.5) / len(sides) - 0.4 for x in range(len(results))]
            panel.bar(places, medians, 0.8 / len(sides), yerr=spread, label=side)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(range(len(results)), ["\n".join(key) for key in results], fontsize=8)
        panel.set_title(TASKS[task])
    panels[0].set_ylabel(f"speed over {options.sides[0]}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(options.plot, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small"])
    parser.add_argument("--layouts", nargs="+", default=["2x1", "1x2", "2x2"])
    parser.add_argument("--sides", nargs="+", choices=(*SIDES, "plain", "trl"), default=SIDES)
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--turns", type=int, default=10, help="of three batches, at least 2")
    parser.add_argument("--sizes", type=json.loads, default={}, help='such as {"layers": 40}')
    parser.add_argument("--strategy", type=json.loads, default={}, help="more options for ours")
    parser.add_argument("--trl", type=json.loads, default={}, help="more options for SFTConfig")
    parser.add_argument("--training-only", action="store_true")
    parser.add_argument("--memory", action="store_true", help="also a run for the peak in training")
    parser.add_argument(
        "--equal", action="store_true", help="no gloo tuning, one scheduling policy"
    )
    parser.add_argument("--delay", type=float, help="in ms, between two halves of the ranks")
    parser.add_argument("--plot", help="the path of a picture to write")
    options = parser.parse_args()
    if "trl" in options.sides:
        on_chats = all("chats" in MODELS[model] for model in options.models)
        is_split = any(sizes_of(layout)[1] > 1 for layout in options.layouts)
        if is_split or not on_chats or not options.training_only:
            parser.error("trl needs --training-only, a chat model, and layouts such as 1x1 or 2x1.")
        import benchmarks.stock_trl  # noqa: F401  (here, so that its start-up pays no import)
    if options.equal:
        use_equal_conditions()
    columns = [
        "model",
        "layout",
        "side",
        *TASKS,
        "calls",
        "sent",
        "start-up",
        *["peak"] * options.memory,
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    cases = [(model, layout) for model in options.models for layout in options.layouts]
    nodes = two_nodes(options.delay) if options.delay else contextlib.nullcontext(lambda: None)
    with nodes as options.enter_node:
        results = {case: compare(*case, options) for case in cases}
    if options.plot:
        plot(results, options)


if __name__ == "__main__":
    main()
