"""What `--dtype` converts: it rounds no tensor that `from_pretrained` would keep in fp32."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from lightning_sharded.checkpoint.export.architecture import build_model, is_of_diffusers
from lightning_sharded.checkpoint.export.description import base_name
from lightning_sharded.init import upstream
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread
from lightning_sharded.modules.four_bit import DESCRIPTION


def with_dtype(
    weights: Mapping[str, Unread], dtype: torch.dtype | None, description: dict[str, Any] | None
) -> dict[str, Unread]:
    """Return the weights with the dtypes to write in their `like`s. The writer converts them.

    Args:
        weights: Under their names in the model, with or without PEFT's wrappers.
        description: That of the model, if it is one of transformers or diffusers.
    """
    result = dict(weights)
    if dtype is None:
        return result
    kept = _kept_in_fp32(weights, dtype, description) if description else set()
    quantized = {_layer_of(name) for name, weight in weights.items() if _is_code(name, weight)}
    for name, weight in weights.items():
        is_quantized = ".weight" in name and _layer_of(name) in quantized  # Or one of its scales.
        if weight.like.is_floating_point() and not is_quantized:
            like = weight.like.to(torch.float32 if name in kept else dtype)
            result[name] = Unread(like, weight.read)
    return result


def _is_code(name: str, weight: Unread) -> bool:
    return DESCRIPTION in name or weight.like.dtype.itemsize == 1


def _layer_of(name: str) -> str:
    return name.rpartition(".weight")[0] or name


def _kept_in_fp32(
    weights: Mapping[str, Unread], dtype: torch.dtype, description: dict[str, Any]
) -> set[str]:
    noted = description.get("fp32_modules", {})  # A subclass may add to those of the library.
    patterns = set(noted.get(str(dtype).removeprefix("torch."), ()))
    if is_of_diffusers(description):
        return {name for name in weights if upstream.matches_fp32_module(name, patterns)}
    built: dict[str, Any] = {}
    # One file of weights can be written with no transformers, and for custom code.
    with contextlib.suppress(ModuleNotFoundError, CheckpointError), torch.device("meta"):
        model = build_model(description, dtype)
        built = model.state_dict()
        patterns.update(upstream.fp32_modules(model, dtype))
    buffers = set(description.get("buffers", ()))
    kept = set()
    for name, weight in weights.items():
        own = base_name(name)
        if own in built:
            is_kept = built[own].dtype == torch.float32
        elif description["adapters"]:  # The adapter's own, which PEFT makes in any dtype.
            continue
        else:
            # Only the user's code knows. These are small, and loading rounds those that it should.
            is_kept = own in buffers or weight.like.ndim <= 1
        if is_kept or upstream.matches_fp32_module(own, patterns):
            kept.add(name)
    return kept
