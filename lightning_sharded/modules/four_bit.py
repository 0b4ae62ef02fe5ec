"""The 4-bit layers of bitsandbytes, which QLoRA trains around.

Such a layer's `weight` is a column of packed bytes, which is sharded as any other parameter. Its
`quant_state` has a scale for each block of 64 weights, and stays whole on every rank.
"""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.modules.upstream import load_hooks, parameter_slots
from lightning_sharded.tensors.cuts import take_spans
from lightning_sharded.tensors.lazy import materialized

# In a state_dict, the key of the bytes that describe a weight has this after the weight's name.
DESCRIPTION = ".quant_state.bitsandbytes__"


def is_four_bit(module: nn.Module) -> bool:
    """Whether the module's weight is one of 4 bits, or will be once it is moved to a device."""
    return hasattr(parameter_slots(module).get("weight"), "bnb_quantized")


def state_of(layer: nn.Module) -> Any:
    """Return the `QuantState` of the layer's weight, or None."""
    own = getattr(parameter_slots(layer).get("weight"), "quant_state", None)
    return own or vars(layer).get("quant_state")


def scales_of(layer: nn.Module) -> list[Tensor]:
    """Return the tensors of the layer's `QuantState` that depend on the weight's values."""
    state = state_of(layer)
    return [state.absmax, *((state.offset, state.state2.absmax) if state.nested else ())]


def dequantize(
    packed: Tensor,
    state: Any,
    dtype: torch.dtype | None = None,
    rows: Sequence[tuple[int, int]] | None = None,
) -> Tensor:
    """Return the weight that the bytes stand for, by default in the dtype that it once had.

    `rows` are the starts and lengths of the rows that `packed` holds, if it is only a part. Each
    must be a whole number of blocks.
    """
    from bitsandbytes import functional

    own = copy.copy(state)
    own.dtype = dtype or state.dtype
    if rows is not None:
        scales, width = state.absmax, state.shape[1]
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        spans = (
            (start * width // state.blocksize, n * width // state.blocksize) for start, n in rows
        )
        own.absmax = take_spans(scales, 0, spans).float()
        own.shape, own.nested = torch.Size((sum(n for _, n in rows), width)), False
    weight: Tensor = functional.dequantize_4bit(materialized(packed), own)
    return weight


def saved_state(entries: Mapping[str, Tensor], device: torch.device) -> Any:
    """Return a `QuantState` from a `state_dict`'s entries for one weight, other than its bytes."""
    from bitsandbytes.functional import QuantState

    own = {key: materialized(value).detach().cpu().clone() for key, value in entries.items()}
    return QuantState.from_dict(own, device)


def load_scales_too(layer: nn.Module) -> None:
    """Have `load_state_dict` take the scales. bitsandbytes saves them, and does not load them."""
    if _load_scales not in load_hooks(layer):
        layer.register_load_state_dict_pre_hook(_load_scales)


def new_layers_load_scales() -> contextlib.AbstractContextManager[object]:
    """Return a context that calls `load_scales_too` for each 4-bit layer that is built in it."""

    def on_register(module: nn.Module, name: str, parameter: Any) -> None:
        if name == "weight" and hasattr(parameter, "bnb_quantized"):
            load_scales_too(module)

    return nn.modules.module.register_module_parameter_registration_hook(on_register)


def _load_scales(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    keys = [key for key in state if key.startswith(f"{prefix}weight.")]
    if not any(DESCRIPTION in key for key in keys):
        return
    if state_of(layer) is None:
        layer.weight.to(layer.weight.device)  # This packs it in place.
    own = state_of(layer)
    # In place, since the layer and its weight share the object.
    vars(own).update(vars(saved_state({key: state.pop(key) for key in keys}, own.absmax.device)))
