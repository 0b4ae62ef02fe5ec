"""`plan`'s step times beside real ones on slow links: python -m benchmarks.step_time

Half of the ranks are in each of two network namespaces. `check` measures the links and the CPU, and
`plan` ranks the layouts from that alone. Then each layout runs with the options that `plan` gave
it, and with none. The jobs take turns, a step at a time. Needs
root, iproute2 and vde2.
"""

import argparse
import logging
import operator
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader
from tqdm import tqdm

from benchmarks.launch import results_of
from benchmarks.network import two_nodes
from benchmarks.turns import in_turns
from lightning_sharded import Sharded2DStrategy
from lightning_sharded.advisor.estimator import Choice
from lightning_sharded.cli import plan
from lightning_sharded.cli.advice import strategy_arguments
from lightning_sharded.cli.check.links import measure_speeds
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.demos.llama import SmallLlama

WARM_UP, VOCABULARY = 2, 512


@dataclass
class Case:
    ranks: int
    delay_ms: float
    megabytes_per_second: float
    width: int
    samples: int  # for each rank
    tokens: int
    memory: str = "4GB"

    @property
    def sizes(self):
        return {"vocabulary": VOCABULARY, "width": self.width, "layers": 4, "heads": 4}


CASES = {
    "2-rate-weights": Case(2, 0, 30, 256, 1, 64),
    "2-rate-tokens": Case(2, 0, 30, 128, 4, 256),
    "2-rate-memory": Case(2, 0, 100, 256, 4, 256, "90MB"),
    "2-delay": Case(2, 5, 30, 128, 2, 128),
    "4-rate": Case(4, 0, 50, 256, 1, 128),
    "4-delay": Case(4, 3, 30, 128, 1, 256),
}


def on_nodes(enter, work, *arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    enter()
    return work(*arguments)


def speeds_of(case):
    dist.init_process_group("gloo")
    return measure_speeds(Mesh(Layout(2, case.ranks // 2), torch.device("cpu")))


def estimates_of(case, speeds):
    """`plan`'s rows in its order, and then the layouts with no options but those that they need."""
    with tempfile.TemporaryDirectory() as folder:
        speeds.save(file := Path(folder, "speeds.json"))
        arguments = [f"--model.{name}={value}" for name, value in case.sizes.items()]
        arguments += [f"--speeds={file}", f"--memory={case.memory}"]
        arguments += [f"--batch={case.samples}x{case.tokens + 1}"]
        arguments += ["--trainer.strategy.tensor_parallel_size=1"]
        arguments += ["--trainer.strategy.data_parallel_size=auto"]
        logging.disable(logging.WARNING)
        search = plan.Job(*plan.parse(arguments), tqdm(disable=True)).search()
    found = search.ranked(search.layouts())
    settings = replace(search.given.choice.settings, resident_bytes=0)
    for layout in search.layouts():
        if layout.cp > 1 and (layout.tp > 1 or any(e.choice.layout.cp > 1 for e in found)):
            continue
        for recomputes in (False, True):
            own = replace(settings, activation_checkpointing=recomputes)
            estimate = search.estimator.estimate(
                Choice(layout, own, search.global_batch // layout.dp, 1)
            )
            if estimate.memory.total <= search.room:
                found.append(estimate)
                break
    plain = search.given.choice
    return [(e.choice, strategy_arguments(e.choice, plain), e.time.total) for e in found]


class StepTimes(Callback):
    def __init__(self, turns):
        self.turns, self.seconds, self.started = turns, [], time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.seconds.append(time.perf_counter() - self.started)
            self.turns.pass_on()
            self.started = time.perf_counter()


def step_times(case, choice, arguments, steps, turns):
    """The estimate leaves out the weights that "auto" keeps, and so does the run."""
    timer = StepTimes(turns)
    trainer = Trainer(
        accelerator="cpu",
        devices=case.ranks,
        strategy=Sharded2DStrategy(**{"resident_bytes": 0} | arguments),
        accumulate_grad_batches=choice.accumulation,
        max_epochs=1,
        callbacks=timer,
        barebones=True,
    )
    torch.manual_seed(0)
    rows = (WARM_UP + steps) * case.ranks * case.samples
    data = DataLoader(torch.randint(VOCABULARY, (rows, case.tokens + 1)), choice.samples)
    trainer.fit(SmallLlama(**case.sizes), data)
    return timer.seconds[WARM_UP:]


def compare(name, case, steps):
    with two_nodes(case.delay_ms, case.megabytes_per_second * 1e6) as enter:
        speeds = results_of(case.ranks, partial(on_nodes, enter, speeds_of, case))[0]
        rows = results_of(1, partial(estimates_of, case, speeds))[0]
        works = [partial(on_nodes, enter, step_times, case, *row[:2], steps) for row in rows]
        jobs = [list(map(max, zip(*job, strict=True))) for job in in_turns(case.ranks, works)]
    link, gigaflops = speeds.between_nodes, speeds.device.full_flops / 1e9
    print(f"\n{name}: {link.latency * 1e3:.1f} ms, {link.bandwidth / 1e6:.0f} MB/s", end=", ")
    print(f"and {gigaflops:.0f} GFLOP/s for a rank")
    print("| layout | batch | options | estimated | measured | error |\n" + "|---" * 6 + "|")
    for (choice, arguments, estimated), times in zip(rows, jobs, strict=True):
        measured = statistics.median(times)
        options = [k for k, v in arguments.items() if v not in (False, "0B") and "size" not in k]
        cells = [choice.layout, f"{choice.samples} x {choice.accumulation}", ", ".join(options)]
        cells += [f"{estimated:.3f} s", f"{measured:.3f} s", f"{estimated / measured - 1:+.0%}"]
        print(f"| {' | '.join(map(str, cells))} |")
    ratios = (statistics.median(map(operator.truediv, jobs[0], times)) for times in jobs)
    print(f"The first choice takes {max(ratios):.2f} times as long as the best.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    for name in options.cases:
        compare(name, CASES[name], options.steps)


if __name__ == "__main__":
    main()
