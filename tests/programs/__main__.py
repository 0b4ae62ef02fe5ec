"""Runs seeded random programs on layouts and on one device, and lists those that differ."""

import argparse
import contextlib
import sys
import tempfile

from tests import conftest  # noqa: F401  (sets up this process for forking)
from tests.programs.program import Program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    options = parser.parse_args()
    failed = []
    for seed in range(options.first, options.first + options.count):
        program = Program.drawn(seed)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                program.check()
            except (AssertionError, RuntimeError) as error:
                failed.append(seed)
                print(f"{program}\n{str(error)[-1500:]}\n", flush=True)
    print(f"{len(failed)} of {options.count} programs differ from one device: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
