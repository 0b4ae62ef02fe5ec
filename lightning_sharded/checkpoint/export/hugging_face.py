"""Exporting a Hugging Face model of a checkpoint, as the folder that `from_pretrained` loads."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_sharded.checkpoint.export.architecture import build_model, is_of_diffusers
from lightning_sharded.checkpoint.export.base_model import with_base_weights
from lightning_sharded.checkpoint.export.description import NOTE
from lightning_sharded.checkpoint.export.dtypes import with_dtype
from lightning_sharded.checkpoint.export.folder import (
    new_folder,
    write_file,
    write_shards,
    write_weights,
)
from lightning_sharded.checkpoint.export.plain import weights_under
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.init import upstream
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread, converted

SHARD_BYTES = 5 * 10**9
DIFFUSERS_STEM = "diffusion_pytorch_model"


def write_hugging_face(
    checkpoint: dict[str, Any],
    target: Location,
    prefix: str = "",
    dtype: torch.dtype | None = None,
    merge: bool = False,
    shard_bytes: int = SHARD_BYTES,
    base: str | None = None,
) -> dict[str, Any]:
    """Write the model's folder and return its description, or raise and write nothing.

    Args:
        prefix: The model's name in the LightningModule, if there are several.
        dtype: For the weights that are floats, other than those that the model keeps in fp32.
        merge: For a model with adapters, write the merged model and not the adapters.
        base: Where the weights are that `save_frozen=False` has left out.
    """
    notes = checkpoint.get(OWN_KEY, {}).get(NOTE)
    path, description = _choose_model(notes, prefix.strip("."))
    if merge or base or not description["adapters"]:  # Adapters alone need no base model.
        checkpoint = with_base_weights(checkpoint, base)
    weights = weights_under(path, checkpoint["state_dict"])
    if not weights:
        raise CheckpointError(f"The checkpoint has none of the weights of {path}.")
    if merge and not description["adapters"]:
        raise CheckpointError("The model has no adapters to merge. Leave --merge out.")
    with new_folder(target) as folder:
        for name, content in () if is_of_diffusers(description) else notes["files"].items():
            write_file(folder, name, content.numpy().tobytes())
        if description["adapters"]:  # These import PEFT.
            from lightning_sharded.checkpoint.export.adapters import write_adapters
            from lightning_sharded.checkpoint.export.merge import merged_model

            if not merge:
                write_adapters(folder, description, weights, dtype)
                return description
            description, weights = merged_model(description, weights)
        write = _write_diffusers_model if is_of_diffusers(description) else _write_model
        write(folder, description, weights, dtype, shard_bytes)
    return description


def _choose_model(notes: dict[str, Any] | None, prefix: str) -> tuple[str, dict[str, Any]]:
    if notes is None or "error" in notes:
        cause = "has no such model, or is from release 0.3.0 or another strategy"
        if notes is not None:
            cause = f"could not be given its config when it was saved ({notes['error']})"
        raise CheckpointError(
            f"--format hf needs a model of transformers or diffusers, and this checkpoint {cause}. "
            "Export the weights alone as OUT.safetensors, or resume the run and save again."
        )
    models = notes["models"]
    if not prefix and len(models) == 1:
        (prefix,) = models
    if prefix not in models:
        raise CheckpointError(f"Name the model with --prefix: {' or '.join(models)}.")
    return prefix, models[prefix]


def _write_diffusers_model(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Unread],
    dtype: torch.dtype | None,
    shard_bytes: int,
) -> None:
    """Its weights have the same names on disk, and its config does not name their dtype."""
    _require_none_missing(description["parameters"] - weights.keys())
    weights = with_dtype(weights, dtype, description)
    if sum(weight.like.nbytes for weight in weights.values()) <= shard_bytes:
        write_weights(folder / f"{DIFFUSERS_STEM}.safetensors", weights)
    else:
        write_shards(folder, weights, shard_bytes, DIFFUSERS_STEM)
    write_file(folder, "config.json", description["config"].encode())


def _require_none_missing(missing: set[str]) -> None:
    if missing:
        raise CheckpointError(
            f"The checkpoint lacks {min(missing)}, which from_pretrained would make up. Export "
            "what it has as OUT.safetensors, or load the model and call its save_pretrained."
        )


def _write_model(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Unread],
    dtype: torch.dtype | None,
    shard_bytes: int,
) -> None:
    config = json.loads(description["config"])
    left_out = {*description["tied"], *description["left_out"]}
    weights = {name: weight for name, weight in weights.items() if name not in left_out}
    floats = (weight.like.dtype for weight in weights.values() if weight.like.is_floating_point())
    config["dtype"] = str(dtype or next(floats)).removeprefix("torch.")
    for part in config.values() if dtype else ():
        if isinstance(part, dict) and "model_type" in part and part.get("dtype"):
            part["dtype"] = config["dtype"]
    weights = with_dtype(weights, dtype, description)
    if description["library_class"] is not None:
        weights = _as_saved(description, weights, left_out)
    write_shards(folder, weights, shard_bytes)
    write_file(folder, "config.json", json.dumps(config, indent=2, sort_keys=True).encode())
    for name, text in description["code"].items():
        write_file(folder, name, text.encode())
    if description["generation_config"] is not None:
        write_file(folder, "generation_config.json", description["generation_config"].encode())


def _as_saved(
    description: dict[str, Any], weights: dict[str, Unread], left_out: set[str]
) -> dict[str, Unread]:
    """Under the names that `save_pretrained` writes."""
    with torch.device("meta"):
        model = build_model(description)
    _require_none_missing(dict(model.named_parameters()).keys() - weights.keys() - left_out)
    upstream.use_conversions(model, description["conversions"])
    # A rename may depend on the names before it, so all are renamed in one call.
    everything = upstream.as_saved(model, {name: weight.like for name, weight in weights.items()})
    new_names = {id(like): name for name, like in everything.items()}
    saved: dict[str, Unread] = {}
    for names in upstream.groups_for_saving(model, weights):
        if id(weights[names[0]].like) in new_names:
            saved |= {new_names[id(weights[name].like)]: weights[name] for name in names}
        else:
            sources = {name: weights[name] for name in names}
            saved |= converted(sources, partial(upstream.as_saved, model))
    if odd := saved.keys() ^ everything.keys():
        raise CheckpointError(
            f"{min(odd)} cannot be converted by itself. Load the model with load_from_checkpoint, "
            "and call its save_pretrained."
        )
    return saved
