"""Exporting PEFT's adapters alone, as the folder that `PeftModel.from_pretrained` loads."""

import json
import logging
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.ln_tuning.layer import LNTuningLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from lightning_sharded.checkpoint.export.description import ADAPTER_CONFIG, base_name, is_saved_copy
from lightning_sharded.checkpoint.export.dtypes import with_dtype
from lightning_sharded.checkpoint.export.folder import write_file, write_weights
from lightning_sharded.checkpoint.export.rebuilt import (
    OnDisk,
    RebuiltModel,
    calling_peft,
    replace_parameters,
)
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread

log = logging.getLogger(__name__)

# These change the base weights by data or by chance, so loading the adapter cannot do it again.
UNREPEATABLE_INITS = ("astra", "corda", "lora_ga", "pissa_niter")


def write_adapters(
    folder: Path, description: dict[str, Any], weights: dict[str, Unread], dtype: torch.dtype | None
) -> None:
    """Write each adapter as `save_pretrained` does: "default" on top, others in subfolders."""
    notes = description["adapters"]
    rebuilt = RebuiltModel(description, weights, unpack=False)
    if isinstance(rebuilt.model, peft.PeftMixedModel):
        raise CheckpointError("PEFT has no format for adapters of mixed methods. Pass --merge.")
    if rebuilt.untied:
        raise CheckpointError(
            f"{rebuilt.untied[0]} was trained apart from a tensor to which PEFT ties it as it "
            "loads, so one of them would be lost. Pass --merge."
        )
    for name, text in notes["configs"].items():
        if name in rebuilt.rescaled:
            raise CheckpointError(
                f'The scale of the adapter "{name}" was changed, as by set_scale, and its config '
                "cannot say so. Pass --merge, or restore the scale before you save."
            )
        _unmerge(rebuilt, _tensors_of(rebuilt, name, notes))
        chosen = _tensors_of(rebuilt, name, notes)
        own = "." if name == "default" else name
        write_file(folder, f"{own}/{ADAPTER_CONFIG}", _config_of(rebuilt, name, text).encode())
        unread = {key: _unread(tensor) for key, tensor in chosen.items()}
        file = folder / own / "adapter_model.safetensors"
        write_weights(file, with_dtype(unread, dtype, description))


def _tensors_of(rebuilt: RebuiltModel, adapter: str, notes: dict[str, Any]) -> dict[str, Tensor]:
    """What PEFT saves, and what else was trained. Its loader takes any name of the model."""
    state = rebuilt.model.state_dict(keep_vars=True)
    for name in rebuilt.lacking:
        if isinstance(state[name], OnDisk):
            del state[name]
        else:  # So is all that PEFT computes from it.
            state[name] = state[name].to("meta")
    fix = "Load the model with load_from_checkpoint, and call its save_pretrained."
    with calling_peft(f'save the adapter "{adapter}"', fix):
        chosen: dict[str, Tensor] = peft.get_peft_model_state_dict(
            rebuilt.model, state, adapter, save_embedding_layers=notes["with_embeddings"]
        )
    wrong = {id(tensor) for *_, tensor in rebuilt.wrongly_rebuilt()}
    lacks_prompt = any(name.startswith(f"prompt_encoder.{adapter}.") for name in rebuilt.lacking)
    if not chosen or lacks_prompt or any(t.is_meta or id(t) in wrong for t in chosen.values()):
        raise CheckpointError(
            f'The adapter "{adapter}" cannot be exported from this checkpoint, which lacks some of '
            "its tensors. Load the model with load_from_checkpoint, and call its save_pretrained."
        )
    for name in _trained_base_names(rebuilt, notes):
        if name in rebuilt.weights:
            chosen.setdefault(name, state[name] if name in state else OnDisk(rebuilt.weights[name]))
    return chosen


def _trained_base_names(rebuilt: RebuiltModel, notes: dict[str, Any]) -> list[str]:
    """A user may unfreeze base weights, and a frozen BatchNorm still updates its statistics."""
    names = list(notes.get("trainable", ()))
    for path, module in rebuilt.base.named_modules():
        if getattr(module, "track_running_stats", False):
            names += [name for name, _ in module.named_buffers(path, recurse=False)]
    built = rebuilt.base.state_dict(keep_vars=True)
    of_adapters = {n for n in built if is_saved_copy(n) or base_name(n) not in rebuilt.base_names}
    return [rebuilt.prefix + name for name in names if name not in of_adapters]


def _unmerge(rebuilt: RebuiltModel, chosen: dict[str, Tensor]) -> None:
    """Undo `merge_adapter` where it has changed a chosen tensor, or it would be applied twice."""
    written = {id(tensor) for tensor in chosen.values() if isinstance(tensor, OnDisk)}
    layers = [
        layer
        for layer in rebuilt.base.modules()
        if isinstance(layer, BaseTunerLayer) and layer.merged
        # LN tuning merges by swapping its own layer with the base model's.
        if isinstance(layer, LNTuningLayer) or written & set(map(id, layer.parameters()))
    ]
    in_memory = {
        id(weight): nn.Parameter(weight.materialize(), requires_grad=False)
        for layer in layers
        for weight in layer.parameters()
        if isinstance(weight, OnDisk)
    }
    replace_parameters(rebuilt.model, lambda _, weight: in_memory.get(id(weight), weight))
    fix = "Pass --merge, or call unmerge_adapter before you save."
    with calling_peft("undo merge_adapter", fix):
        for layer in layers:
            layer.unmerge()


def _config_of(rebuilt: RebuiltModel, adapter: str, text: str) -> str:
    fields = json.loads(text)
    if fields["peft_type"] == "ADALORA":  # Choosing its tensors has renamed the pattern's keys.
        fields["rank_pattern"] = rebuilt.model.peft_config[adapter].rank_pattern
    if str(init := fields.get("init_lora_weights")).startswith(UNREPEATABLE_INITS):
        log.warning(
            f'init_lora_weights="{init}" has changed the base weights, and the adapter fits only '
            "the changed ones. Pass --merge for a model that stands alone."
        )
    return json.dumps(fields, indent=2, sort_keys=True)


def _unread(tensor: Tensor) -> Unread:
    if isinstance(tensor, OnDisk):
        return tensor.source
    return Unread(tensor.detach().to("meta"), tensor.detach)
