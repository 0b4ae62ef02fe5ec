"""Unpacking the 4-bit weights of a checkpoint, so that adapters can be merged into them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.checkpoint.export.description import base_name
from lightning_sharded.init.hugging_face import inherits_from
from lightning_sharded.init.unread import Unread
from lightning_sharded.modules.four_bit import DESCRIPTION, dequantize, saved_state


def has_packed_weights(weights: dict[str, Unread]) -> bool:
    """Whether any of the weights is one of 4 bits."""
    return any(DESCRIPTION in name for name in weights)


def without_packed(weights: dict[str, Unread]) -> dict[str, Unread]:
    """Return the weights other than those of 4 bits and their scales."""
    packed = {name.partition(DESCRIPTION)[0] for name in weights if DESCRIPTION in name}
    return {
        name: weight
        for name, weight in weights.items()
        if name.rpartition(".weight")[0] + ".weight" not in packed
    }


def unpacked(weights: dict[str, Unread], model: nn.Module) -> dict[str, Unread]:
    """Return the weights with a plain one for each packed one and its scales.

    `model` has the layers as they were before they were quantized, and no adapters.
    """
    result = dict(weights)
    for name in [key.partition(DESCRIPTION)[0] for key in weights if DESCRIPTION in key]:
        scales = {key: result.pop(key) for key in weights if key.startswith(f"{name}.")}
        layer = model.get_submodule(base_name(name).removesuffix(".weight"))
        transposes = inherits_from(layer, "transformers", "Conv1D")
        state = _state(scales)
        like = torch.empty(state.shape, dtype=state.dtype, device="meta")
        read = partial(_read, weights[name], scales, transposes)
        result[name] = Unread(like.T if transposes else like, read)
    return result


def _state(scales: dict[str, Unread]) -> Any:
    return saved_state({key: each.read() for key, each in scales.items()}, torch.device("cpu"))


def _read(packed: Unread, scales: dict[str, Unread], transposes: bool) -> Tensor:
    weight = dequantize(packed.read(), _state(scales))
    return weight.T.contiguous() if transposes else weight
