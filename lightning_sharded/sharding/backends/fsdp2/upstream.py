"""The private names of FSDP2 that we use. Each has a test."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter

__all__ = ["AllGather", "ReduceScatter"]


def _group(holder: FSDPModule) -> Any:
    return holder._get_fsdp_state()._fsdp_param_group


def initialize(root: FSDPModule) -> None:
    """Do what the root's first call does, with no call for the user's global hooks to see."""
    root._get_fsdp_state()._lazy_init()


def create_gathered_parameters(holder: FSDPModule, ranks: int) -> None:
    """Make the objects that the first gather would make, with no storage and no collective."""
    for parameter in _group(holder).fsdp_params:
        elements = parameter.padded_sharded_param_size.numel()
        dtype = parameter.param_dtype or parameter.orig_dtype
        parameter.init_all_gather_outputs([elements], [dtype], ranks, parameter.device)
        parameter.init_unsharded_param()
        parameter.free_unsharded_param()


def gathered_parameters(holder: FSDPModule) -> list[nn.Parameter]:
    """Return the gathered parameters: always the same objects, with no storage in between."""
    return [parameter.unsharded_param for parameter in _group(holder).fsdp_params]


def gather_buffer(holder: FSDPModule, position: int) -> Tensor:
    """Return the tensor whose storage FSDP2 allocates, fills and frees for that parameter."""
    buffer: Tensor = _group(holder).fsdp_params[position].all_gather_outputs[0]
    return buffer


def reduce_gradients(holder: FSDPModule) -> None:
    """Reduce-scatter the gradients of the gathered parameters, adding to those of the shards."""
    _group(holder).post_backward()


def wait_for_reductions(root: FSDPModule) -> None:
    """Make the current stream wait for all reductions under the root."""
    state: Any = root._get_fsdp_state()
    # torch 2.16 expects its own backward hook to have chosen this.
    state._state_ctx.manual_backward_finalization_active = False
    state._root_post_backward_final_callback()
