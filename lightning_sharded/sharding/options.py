"""What an engine is given: its options, and the state in which it finds the model."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Role
from lightning_sharded.tensors.cuts import Cut


@dataclass(frozen=True)
class EngineOptions:
    """The settings that an engine needs."""

    autocast_dtype: torch.dtype | None = None  # under mixed precision, what matrices are sent as
    resident_bytes: int | Literal["auto"] = "auto"
    cpu_offload: bool = False
    prefetch: bool = True
    largest_unsharded: int = 0  # A parameter with at most so many elements is not sharded.


@dataclass(frozen=True)
class ShardingInput:
    """What tensor parallelism will cut, where values come from, and what to compile."""

    values_of: Callable[[nn.Parameter], Tensor]  # whole, and equal on all ranks; a collective
    cuts: Mapping[nn.Parameter, Cut]
    split_layers: Collection[nn.Module]  # those that compute with a part of their parameters
    # How to compile the forward of some of the `stacked_layers`.
    compiled: Mapping[nn.Module, Callable[[Any], Any]]
    # The weights that are sharded over another role of `REPLICAS_OF` than `WEIGHT_SHARDS`.
    rows_over: Mapping[nn.Parameter, Role] = field(default_factory=dict)
