"""`fit`, `validate`, `test` and `predict`: LightningCLI with our strategy as its default."""

import sys
import warnings
from importlib.resources import files

from lightning.pytorch.cli import LightningCLI

from lightning_sharded.integrations.trainer.guards import OLD_PACKAGE

BAD_ARGUMENTS = 2  # the parser's exit code
NAMES_A_MODEL = ("-c", "--config", "--model", "--model.class_path")


def with_demo_by_default(arguments: list[str]) -> list[str]:
    """Return the arguments, with the demo's config in front if they name no model."""
    if any(argument.partition("=")[0] in NAMES_A_MODEL for argument in arguments):
        return arguments
    return ["--config", str(files("lightning_sharded.demos") / "demo.yaml"), *arguments]


def run(command: str, arguments: list[str]) -> None:
    """Run a subcommand of LightningCLI, such as `fit`, with the rest of the command line."""
    arguments = with_demo_by_default(arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        try:
            LightningCLI(trainer_defaults={"strategy": "sharded2d"}, args=[command, *arguments])
        except SystemExit as end:
            if end.code == BAD_ARGUMENTS and "pytorch_lightning" in sys.modules:
                print(OLD_PACKAGE, file=sys.stderr)
            raise
