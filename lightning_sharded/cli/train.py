"""`fit`, `validate`, `test` and `predict`: LightningCLI with our strategy as its default."""

import pkgutil
import warnings
from importlib.resources import files
from pathlib import Path

import yaml
from lightning.pytorch.cli import LightningCLI

NAMES_A_MODEL = ("-c", "--config", "--model", "--model.class_path")


def with_demo_by_default(arguments: list[str]) -> list[str]:
    """Return the arguments, with the demo's config in front if they name no model."""
    if any(argument.partition("=")[0] in NAMES_A_MODEL for argument in arguments):
        return arguments
    return ["--config", str(files("lightning_sharded.demos") / "demo.yaml"), *arguments]


def is_for_pytorch_lightning(arguments: list[str]) -> bool:
    """Whether the model that the arguments name is a module of the `pytorch_lightning` package."""
    name = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        option, has_value, value = argument.partition("=")
        value = value if has_value else following
        if option in ("-c", "--config"):
            name = _model_of_config(value) or name
        elif option in NAMES_A_MODEL:
            name = value
    try:
        ancestors = pkgutil.resolve_name(name or "").__mro__
    except (ImportError, AttributeError, TypeError, ValueError):  # LightningCLI reports the cause.
        return False
    return any(kind.__module__.startswith("pytorch_lightning.") for kind in ancestors)


def _model_of_config(path: str) -> str | None:
    try:
        model = yaml.safe_load(Path(path).read_bytes())["model"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):  # as above
        return None
    return str(model.get("class_path", "") if isinstance(model, dict) else model)


def run(command: str, arguments: list[str]) -> None:
    """Run a subcommand of LightningCLI, such as `fit`, with the rest of the command line."""
    arguments = with_demo_by_default(arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        LightningCLI(trainer_defaults={"strategy": "sharded2d"}, args=[command, *arguments])
