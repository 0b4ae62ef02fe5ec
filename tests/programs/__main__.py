"""Runs seeded random programs on layouts and on one device, and lists those that differ."""

import argparse
import contextlib
import itertools
import sys
import tempfile

import torch

from lightning_sharded.parallel.tensor.activations import backend
from tests import conftest  # noqa: F401  (sets up this process for forking)
from tests.harness import Run
from tests.programs.program import InvalidProgram, Program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--context", action="store_true", help="start with tokens split")
    parser.add_argument("--compile", action="store_true", help="compile, with tokens split")
    options = parser.parse_args()
    if options.compile:  # Inductor would take a minute for each program.
        backend.default_compiler = torch._dynamo.lookup_backend("aot_eager")
    Run.slow_paths = [""]  # Any fallback will do here.
    seeds, compared, failed = itertools.count(options.first), 0, []
    while compared < options.count:
        program = Program.drawn(next(seeds))
        program = program.with_context_parallelism() if options.context else program
        program = program.with_compilation() if options.compile else program
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                program.check()
            except InvalidProgram as error:
                print(f"Seed {program.seed} fails on one device: {str(error).splitlines()[-1]}")
                continue
            except (AssertionError, RuntimeError) as error:
                failed.append(program.seed)
                print(f"{program}\n{error}\n")
        compared += 1
        if compared % 25 == 0 or compared == options.count:
            print(
                f"{len(failed)} of {compared} programs differ from one device: {failed}", flush=True
            )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
