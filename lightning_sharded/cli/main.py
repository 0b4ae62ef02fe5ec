"""The entry point: Lightning's commands, and those for checkpoints."""

import os
import sys

from lightning_sharded.cli import checkpoints, plan, train
from lightning_sharded.cli.check.command import run as run_check

USAGE = """usage: lightning-sharded COMMAND [options]

  fit | validate | test | predict   run a LightningModule, or the demo if none is named
  plan                              show what `fit` would split, and each layout's memory
  check                             test each layout and engine on this machine or cluster
  inspect CKPT                      show a checkpoint's step, layout and sizes, and check it
  export CKPT OUT                   write a plain .ckpt, or the weights as .safetensors

Each command has its own --help."""


def main() -> None:
    """Run the subcommand that the command line names."""
    command, *arguments = sys.argv[1:] or ["--help"]
    sys.path.append(os.getcwd())  # for the user's own classes, as under `python -m`
    if command in ("inspect", "export"):
        checkpoints.run(command, arguments)
    elif command == "check":
        run_check(arguments)
    elif command == "plan":
        plan.run(arguments)
    elif command in ("fit", "validate", "test", "predict"):
        train.run(command, arguments)
    elif command in ("-h", "--help"):
        print(USAGE)
    else:
        sys.exit(f"{command!r} is not a command.\n{USAGE}")
