"""Exporting PEFT's adapters, alone or merged. PEFT does the work, on a model with no weights."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from lightning_sharded.checkpoint.export.description import ADAPTER_CONFIG
from lightning_sharded.checkpoint.export.folder import write_file, write_weights
from lightning_sharded.checkpoint.export.four_bit import unpacked
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import ComputedTogether, Unread

WRAPPED = "base_model.model."  # what a PeftModel puts before the names of its base model


class Adapters:
    """The adapters of one model in a checkpoint.

    Args:
        base: The model with no adapters, on the meta device. It is changed.
        notes: What `description.py` has noted of the adapters.
    """

    def __init__(self, base: nn.Module, notes: dict[str, Any], weights: dict[str, Unread]) -> None:
        self._notes = notes
        self._base_names = list(base.state_dict())
        prefix = "" if notes["is_wrapped"] else WRAPPED
        self._weights = {prefix + name: weight for name, weight in weights.items()}
        (first, config), *others = ((n, _config(text)) for n, text in notes["configs"].items())
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            self._model = peft.get_peft_model(base, config, first)
            for name, other in others:
                self._model.add_adapter(name, other)
        self._is_prompt = config.is_prompt_learning
        for name in sorted(self._weights.keys() - self._model.state_dict().keys()):
            if notes["configs"].keys() & name.split("."):
                raise CheckpointError(
                    f"{name} belongs to a layer that your own class adds, which export cannot "
                    "build. Load the model with load_from_checkpoint, and call its save_pretrained."
                )

    def write(self, folder: Path, dtype: torch.dtype | None) -> None:
        """Write each adapter as `save_pretrained` does: "default" on top, others in subfolders."""
        by_shape = {name: weight.like for name, weight in self._weights.items()}
        sources = {id(weight.like): weight for weight in self._weights.values()}
        if self._is_prompt:
            self._load_prompt_encoders()
        for name, text in self._notes["configs"].items():
            own = "." if name == "default" else name
            write_file(folder, f"{own}/{ADAPTER_CONFIG}", text.encode())
            chosen = peft.get_peft_model_state_dict(
                self._model, by_shape, name, save_embedding_layers=self._notes["with_embeddings"]
            )
            if not chosen or any(t.is_meta and id(t) not in sources for t in chosen.values()):
                raise CheckpointError(
                    f'The adapter "{name}" cannot be exported from this checkpoint. Load the model '
                    "with load_from_checkpoint, and call its save_pretrained."
                )
            weights = {key: sources.get(id(t), Unread(t, t.clone)) for key, t in chosen.items()}
            write_weights(folder / own / "adapter_model.safetensors", weights, dtype)

    def _load_prompt_encoders(self) -> None:
        own = {n: w.read() for n, w in self._weights.items() if n.startswith("prompt_encoder.")}
        self._model.load_state_dict(own, strict=False, assign=True)
        for name, tokens in self._model.prompt_tokens.items():
            self._model.prompt_tokens[name] = torch.arange(len(tokens))

    def merged(self) -> tuple[dict[str, Unread], set[str]]:
        """Return the base model's weights with the active adapters merged, and which change."""
        if self._is_prompt:
            raise CheckpointError("A learned prompt has no weights to merge. Leave --merge out.")
        self._weights = unpacked(self._weights, self._model)
        self._model.base_model.set_adapter(self._notes["active"])
        layers = dict(_adapted_layers(self._model.get_base_model(), ""))
        weights = {
            name.removeprefix(WRAPPED): weight
            for name, weight in self._weights.items()
            if not name.removeprefix(WRAPPED).startswith(tuple(layers))
        }
        changed = set()
        for prefix, layer in layers.items():
            sources = self._sources_of(prefix, layer)
            merge = ComputedTogether(partial(_merge, layer, sources))
            likes = _unloaded(copy.deepcopy(layer), merge=False).state_dict()
            dtype = next(iter(sources.values())).like.dtype
            for name, like in likes.items():
                like = like.to(dtype) if like.is_floating_point() else like
                weights[prefix + name] = Unread(like, partial(merge.read, name))
                changed.add(prefix + name)
        in_order = {name: weights[name] for name in self._base_names if name in weights}
        return in_order | weights, changed

    def _sources_of(self, prefix: str, layer: nn.Module) -> dict[str, Unread]:
        names = {name: WRAPPED + prefix + name for name in layer.state_dict()}
        if missing := [name for name in names.values() if name not in self._weights]:
            raise CheckpointError(
                f"The checkpoint lacks {missing[0]}, so the adapter cannot be merged. Leave "
                "--merge out, to export the adapter alone."
            )
        return {name: self._weights[full] for name, full in names.items()}


def _config(text: str) -> Any:
    fields = json.loads(text) | {"inference_mode": False}
    if "init_lora_weights" in fields:  # The others compute from the base model's values.
        fields["init_lora_weights"] = True
    if "prompt_tuning_init" in fields:
        fields["prompt_tuning_init"] = "RANDOM"
    return peft.PeftConfig.from_peft_type(**fields)


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _adapted_layers(child, f"{prefix}{name}.")


def _unloaded(layer: Any, merge: bool) -> nn.Module:
    plain: nn.Module
    if hasattr(layer, "unload_and_optionally_merge_module"):
        plain = layer.unload_and_optionally_merge_module(merge, False, None)
        return plain
    if merge:
        layer.merge()
    plain = layer.get_base_layer()
    return plain


@torch.no_grad()
def _merge(layer: nn.Module, sources: Mapping[str, Unread]) -> dict[str, Tensor]:
    filled = copy.deepcopy(layer)
    filled.load_state_dict({name: source.read() for name, source in sources.items()}, assign=True)
    return _unloaded(filled, merge=True).state_dict()
