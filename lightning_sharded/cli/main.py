"""The entry point: Lightning's commands, and those for checkpoints."""

import os
import sys
from types import ModuleType

from lightning_sharded.cli import checkpoints, plan, train
from lightning_sharded.cli.check.command import run as run_check

USAGE = """usage: lightning-sharded COMMAND [options]

  fit | validate | test | predict   run a LightningModule, or the demo if none is named
  plan                              show what `fit` would split, and each layout's memory
  check                             test each layout and engine on this machine or cluster
  inspect CKPT                      show a checkpoint's step, layout and sizes, and check it
  export CKPT OUT                   write a plain .ckpt, .safetensors, or a Hugging Face folder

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
        _for_models_package(plan, arguments).run(arguments)
    elif command in ("fit", "validate", "test", "predict"):
        _for_models_package(train, arguments).run(command, arguments)
    elif command in ("-h", "--help"):
        print(USAGE)
    else:
        sys.exit(f"{command!r} is not a command.\n{USAGE}")


def _for_models_package(module: ModuleType, arguments: list[str]) -> ModuleType:
    if not train.is_for_pytorch_lightning(arguments):
        return module
    from lightning_sharded.integrations.twin.loader import twin_of

    return twin_of(module.__name__)
