"""Getting the quantized layers of bitsandbytes ready to be sharded."""

from typing import Any

from torch import nn

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.hugging_face import inherits_from
from lightning_sharded.modules.four_bit import is_four_bit, load_scales_too, scales_of, state_of
from lightning_sharded.tensors.replicas import broadcast_from_first


def pack_weights(model: nn.Module, mesh: Mesh) -> None:
    """Quantize what is not yet, as the move to a device does on one device."""
    layer: Any
    for layer in filter(is_four_bit, model.modules()):
        if not layer.weight.bnb_quantized:
            layer.weight.to(mesh.device)
            layer.weight.data = layer.weight.data.cpu()
        dtype, bias = getattr(layer, "compute_dtype", None), getattr(layer, "bias", None)
        if dtype is not None and bias is not None:  # Its first call would do this.
            bias.data = bias.data.to(dtype)
        # On some CPUs, evaluation would reorder the bytes and the scales for a kernel of its own.
        layer.support_avx512bf16_for_cpu = False
        load_scales_too(layer)
    for layer in filter(_is_eight_bit, model.modules()):  # These stay whole.
        layer.weight = layer.weight.to(mesh.device)


def share_scales(model: nn.Module, mesh: Mesh) -> None:
    """Put rank 0's scales on each rank's device, to go with its weights. A collective."""
    layer: Any
    for layer in filter(is_four_bit, model.modules()):
        state_of(layer).to(mesh.device)
        broadcast_from_first(scales_of(layer), mesh.world.group, mesh.device)
    for layer in filter(_is_eight_bit, model.modules()):
        scales = (each for each in (layer.weight.SCB, layer.state.SCB) if each is not None)
        broadcast_from_first(scales, mesh.world.group, mesh.device)


def _is_eight_bit(module: nn.Module) -> bool:
    return inherits_from(module, "bitsandbytes", "Linear8bitLt")
