"""What sets one call of a block apart from those that its check has seen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_sharded.modules.forwards import call_features
from lightning_sharded.parallel.tensor.checking.probe import Call
from lightning_sharded.parallel.tensor.plan import Block, parent_of


def switches_of(module: nn.Module, block: Block) -> Iterator[tuple[str, str, Any]]:
    """Yield the attributes that may choose a branch, as (path, name, value)."""
    for path in sorted({"", *map(parent_of, block.styles)}):
        for name, value in vars(module.get_submodule(path)).items():
            if isinstance(value, bool | str) and name != "training":
                yield path, name, value


def features_of(module: nn.Module, block: Block, call: Call) -> frozenset[object]:
    """Return the switches and the kinds of argument that set this call apart.

    A call with no gradients brings nothing new by its arguments, once the block is checked.
    """
    switches = frozenset(switches_of(module, block))
    if block.checked and not torch.is_grad_enabled():
        return switches
    return switches | call_features(call.args, call.kwargs)
