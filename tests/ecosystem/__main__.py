"""Prints the table of docs/guide/ecosystem.md. `make test-ecosystem` installs and runs it.

Each library's module has `scenario(job)`, which returns the trained weights and what the reloaded
model predicts. Both are compared with those of one device. `SLOW_PATHS` has words of the
`SlowPathWarning`s that it may give.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import sys
import tempfile
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from tests.ecosystem.job import Job
from tests.harness import ENGINES, Run, launch

LIBRARIES = ("pytorch-forecasting", "neuralforecast", "darts", "chemprop", "lightly", "litgpt")
TOLERANCE = 1e-5


def run_in_rank(module, engine, run):
    job = Job(run, engine)
    with contextlib.redirect_stdout(None):
        result = module.scenario(job)
    job.wait()
    return result, job.split_share


def difference(found, expected):
    pairs = zip(tree_leaves(found), tree_leaves(expected), strict=True)
    return max(float(((a - b).abs() / (1 + b.abs())).max()) for a, b in pairs if b.numel())


def row(library):
    module = importlib.import_module(f"tests.ecosystem.with_{library.replace('-', '_')}")
    Run.slow_paths = getattr(module, "SLOW_PATHS", ())

    def outcome(layout, engine):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return launch(layout, partial(run_in_rank, module, engine), seconds=150)[0]

    expected, _ = outcome(None, None)
    outcomes = [outcome(layout, engine) for layout in module.LAYOUTS for engine in ENGINES]
    worst = max(difference(found, expected) for found, _ in outcomes)
    name = f"{library} {importlib.metadata.version(library)}"
    share = f"{max(share for _, share in outcomes):.0%}"
    cells = name, module.MODEL, module.SAVING, ", ".join(module.LAYOUTS), share, f"{worst:.0e}"
    return f"| {' | '.join(cells)} |", worst <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=LIBRARIES)
    torch.set_num_threads(1)
    failed = False
    for library in parser.parse_args().libraries:
        text, agrees = row(library)
        print(text, flush=True)
        failed |= not agrees
    sys.exit(failed)


main()
