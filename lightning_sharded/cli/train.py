"""`fit`, `validate`, `test` and `predict`: LightningCLI with our strategy as its default."""

import inspect
import pkgutil
import re
import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_sharded.integrations.trainer import hyperparameters, upstream

NAMES_A_MODEL = ("-c", "--config", "--model", "--model.class_path")
SETS_AN_ARGUMENT = re.compile(r"--model\.(?:init_args\.|dict_kwargs\.)?(\w+)")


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


def _arguments_of(model: Namespace) -> dict[str, Any]:
    plain = model.as_dict()
    return {**plain.get("init_args", {}), **plain.get("dict_kwargs", {})}


def _usable(saved: dict[str, Any], model: Namespace) -> dict[str, Any]:
    """Leave out the hyperparameters that are no arguments of the model's class."""
    has_kwargs = inspect.getfullargspec(pkgutil.resolve_name(model.class_path)).varkw is not None
    if has_kwargs and upstream.class_path_in(saved) == model.class_path:
        return {name: value for name, value in saved.items() if not name.startswith("_")}
    return {name: saved[name] for name in _arguments_of(model) if name in saved}


@upstream.without_loading_ckpt_path
class _CLI(LightningCLI):
    """Takes the hyperparameters of `--ckpt_path` in its own way.

    Lightning's way passes over a folder, loads all of a file into the memory of each rank, and
    leaves no means to change a value, such as the path of a model that has moved.
    """

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        command = self.config.subcommand
        options = self.config[command]
        saved = hyperparameters.saved_at(options.ckpt_path, options.weights_only is not False)
        if not saved:
            return
        flags = {found[1] for each in args if (found := SETS_AN_ARGUMENT.match(each))}
        taken = {k: v for k, v in _usable(saved, options.model).items() if k not in flags}
        given = _arguments_of(options.model)
        model = {"class_path": options.model.class_path, "dict_kwargs": given | taken}
        self.config = parser.parse_object({command: {"model": model}}, self.config)
        if changes := hyperparameters.differences(taken, given):
            rank_zero_info(f"The model takes these from {options.ckpt_path}: {changes}.")


def run(command: str, arguments: list[str]) -> None:
    """Run a subcommand of LightningCLI, such as `fit`, with the rest of the command line."""
    arguments = with_demo_by_default(arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        _CLI(trainer_defaults={"strategy": "sharded2d"}, args=[command, *arguments])
