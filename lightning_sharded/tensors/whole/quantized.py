"""The optimizer kernels of bitsandbytes, on shards where that gives the whole tensor's result."""

from typing import Any

from torch import Tensor

from lightning_sharded.tensors.blocks import blocks_of
from lightning_sharded.tensors.whole.proxies import LogicalTensor, Proxy
from lightning_sharded.tensors.whole.upstream import named_arguments

STEPS = ("bitsandbytes::optimizer_update_32bit", "bitsandbytes::optimizer_update_8bit_blockwise")
BLOCK_SIZE = 256
_SHARDED, _SCALES = ("p", "g", "state1", "state2"), ("absmax1", "absmax2")


def step_on_shards(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Run one of the `STEPS` on the shards if it can be, and return whether it was."""
    given = named_arguments(operation, args, kwargs)
    sharded = {name: given[name] for name in _SHARDED if given[name] is not None}
    scales: dict[str, Tensor] = {
        name: given[name] for name in _SCALES if given.get(name) is not None
    }
    if not all(isinstance(tensor, LogicalTensor) for tensor in sharded.values()):
        return False
    values = [tensor._sharded_values for tensor in sharded.values()]
    access, sharding = values[0].access, values[0].sharding
    are_alike = all(each.sharding == sharding and not each.is_offloaded for each in values)
    needs_norm = given.get("max_unorm", 0) > 0  # as LAMB and LARS do
    if not (access.in_spmd_region and are_alike) or needs_norm:
        return False
    own = {name: each.local for name, each in zip(sharded, values, strict=True)}
    if scales:
        blocks = blocks_of(sharding, BLOCK_SIZE, values[0].device)
        shape = (sharding.shape.numel() // BLOCK_SIZE,)
        if not blocks.are_aligned or any(
            isinstance(s, Proxy) or s.shape != shape for s in scales.values()
        ):
            return False
        own |= {name: every[blocks.numbers] for name, every in scales.items()}
    with access.writing(values):
        if values[0].local.numel():
            operation(**given | own)
    for name, every in scales.items():
        blocks.share_scales(own[name], every, access.mesh)
    return True
