"""The hyperparameters that LightningCLI takes from `--ckpt_path`, which it does only for a file."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.integrations.trainer import upstream

KEY = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY


def saved_at(path: str | None, weights_only: bool) -> dict[str, Any]:
    """Return a local checkpoint's hyperparameters, or an empty dict.

    It takes a file or a folder, reads no weights, and needs no process group.
    """
    if not path or not os.path.exists(path):  # such as "last", or a URL that needs options
        return {}
    try:
        checkpoint = open_checkpoint(Location.of(path), weights_only)
    except CheckpointError:  # The Trainer opens it with its plugin's options, and reports on it.
        return {}
    saved = checkpoint.get(KEY)
    return upstream.without_instantiator(saved) if isinstance(saved, Mapping) else {}


def warn_of_other_values(module: LightningModule, checkpoint: Mapping[str, Any], path: Any) -> None:
    """Warn if LightningCLI has built the module with other values than the checkpoint holds."""
    saved = checkpoint.get(KEY)
    if not isinstance(saved, Mapping) or not upstream.is_built_by_cli(module):
        return
    if changes := differences(upstream.without_instantiator(saved), module.hparams):
        rank_zero_warn(
            f"{path} was saved with other hyperparameters than {type(module).__name__} was built "
            f"with: {changes}. To use the saved ones, pass that run's config.yaml as --config. "
            "LightningCLI takes them by itself only from a local file."
        )


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Describe the values that both have and that differ, as in "width=16 (not 32)"."""
    return ", ".join(
        f"{name}={value!r} (not {given[name]!r})"
        for name, value in saved.items()
        if name in given and _differ(value, given[name])
    )


def _differ(first: Any, second: Any) -> bool:
    """Compare what a config can hold, where a tuple is a list. An object may not equal its copy."""
    try:
        first, second = json.loads(json.dumps([first, second]), parse_constant=str)
    except (TypeError, ValueError):
        return False
    return bool(first != second)
