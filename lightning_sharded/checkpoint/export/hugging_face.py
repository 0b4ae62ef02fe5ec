"""Exporting a Hugging Face model of a checkpoint, as the folder that `from_pretrained` loads."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.checkpoint.export.description import NOTE
from lightning_sharded.checkpoint.export.folder import new_folder, write_file, write_shards
from lightning_sharded.checkpoint.export.four_bit import has_packed_weights
from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.init import upstream
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread, converted
from lightning_sharded.tensors.shards import fill_from_whole

SHARD_BYTES = 5 * 10**9


def write_hugging_face(
    checkpoint: dict[str, Any],
    target: Location,
    prefix: str = "",
    dtype: torch.dtype | None = None,
    merge: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write the model's folder, or raise a CheckpointError and write nothing.

    Args:
        prefix: The model's name in the LightningModule, if there are several.
        dtype: For the weights that are floats.
        merge: For a model with adapters, write the merged model and not the adapters.
    """
    notes = checkpoint.get(OWN_KEY, {}).get(NOTE)
    path, description = _choose_model(notes, prefix.strip("."))
    weights = _weights_under(path, checkpoint["state_dict"])
    if merge and not description["adapters"]:
        raise CheckpointError("The model has no adapters to merge. Leave --merge out.")
    with new_folder(target) as folder:
        for name, content in notes["files"].items():
            write_file(folder, name, content.numpy().tobytes())
        changed: set[str] = set()
        if description["adapters"]:
            from lightning_sharded.checkpoint.export.adapters import Adapters  # It imports PEFT.

            adapters = Adapters(_without_weights(description), description["adapters"], weights)
            if not merge:
                adapters.write(folder, dtype)
                return
            if has_packed_weights(weights):  # Packing the merged weights would lose the update.
                config = json.loads(description["config"])
                config.pop("quantization_config", None)
                description = description | {"config": json.dumps(config)}
            weights, changed = adapters.merged()
        _write_model(folder, description, weights, changed, dtype, shard_bytes)


def _choose_model(notes: dict[str, Any] | None, prefix: str) -> tuple[str, dict[str, Any]]:
    if notes is None or "error" in notes:
        cause = "has no such model, or is from release 0.3.0 or another strategy"
        if notes is not None:
            cause = f"could not be given its config when it was saved ({notes['error']})"
        raise CheckpointError(
            f"--format hf needs a model of the transformers package, and this checkpoint {cause}. "
            "Export the weights alone as OUT.safetensors, or resume the run and save again."
        )
    models = notes["models"]
    if not prefix and len(models) == 1:
        (prefix,) = models
    if prefix not in models:
        raise CheckpointError(f"Name the model with --prefix: {' or '.join(models)}.")
    return prefix, models[prefix]


def _weights_under(path: str, state: dict[str, Any]) -> dict[str, Unread]:
    prefix = f"{path}." if path else ""
    weights = {
        canonical(name).removeprefix(prefix): Unread(
            torch.empty(value.shape, dtype=value.dtype, device="meta"), partial(_read, value)
        )
        for name, value in state.items()
        if isinstance(value, Tensor) and canonical(name).startswith(prefix)
    }
    if not weights:
        raise CheckpointError(f"The checkpoint has none of the weights of {path}.")
    return weights


def _read(value: Tensor) -> Tensor:
    """A stored tensor would keep what its own `materialize` has read."""
    return fill_from_whole(torch.empty(value.shape, dtype=value.dtype), value)


def _without_weights(description: dict[str, Any]) -> nn.Module:
    import transformers

    kind = getattr(transformers, description["library_class"] or "", None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"transformers {transformers.__version__} lacks the class of this model. Upgrade it, "
            "or load the model with load_from_checkpoint and call its save_pretrained."
        )
    with torch.device("meta"):
        model: nn.Module = kind(_parse_config(kind, description["config"]))
    return model


def _parse_config(kind: Any, text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        return kind.config_class.from_json_file(Path(folder, "config.json"))


def _write_model(
    folder: Path,
    description: dict[str, Any],
    weights: dict[str, Unread],
    changed: set[str],
    dtype: torch.dtype | None,
    shard_bytes: int,
) -> None:
    config, tied = json.loads(description["config"]), description["tied"]
    if changed & {*tied, *tied.values()}:  # An adapter was merged into one of a tied pair.
        config["tie_word_embeddings"], tied = False, {}
    left_out = {*tied, *description["left_out"]}
    weights = {name: weight for name, weight in weights.items() if name not in left_out}
    if description["library_class"] is not None:
        weights = _as_saved(description, weights, left_out)
    floats = (weight.like.dtype for weight in weights.values() if weight.like.is_floating_point())
    config["dtype"] = str(dtype or next(floats)).removeprefix("torch.")
    write_shards(folder, weights, dtype, shard_bytes)
    write_file(folder, "config.json", json.dumps(config, indent=2, sort_keys=True).encode())
    for name, text in description["code"].items():
        write_file(folder, name, text.encode())
    if description["generation_config"] is not None:
        write_file(folder, "generation_config.json", description["generation_config"].encode())


def _as_saved(
    description: dict[str, Any], weights: dict[str, Unread], left_out: set[str]
) -> dict[str, Unread]:
    """Under the names that `save_pretrained` writes."""
    model = _without_weights(description)
    if missing := sorted(dict(model.named_parameters()).keys() - weights.keys() - left_out):
        raise CheckpointError(
            f"The checkpoint lacks {missing[0]}, which from_pretrained would make up. Export what "
            "it has as OUT.safetensors, or load the model and call its save_pretrained."
        )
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
