"""Checking a block on a real batch, once its weights are split."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.checking.check import CheckFailed, UnusableInput, check_block
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup, check_conditions
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.features import features_of, switches_of
from lightning_sharded.parallel.tensor.checking.probe import Call
from lightning_sharded.parallel.tensor.layers.bare_region import BareRegion
from lightning_sharded.parallel.tensor.plan import Block, Source
from lightning_sharded.parallel.tensor.planning.resolve import refusal_error
from lightning_sharded.parallel.tensor.slots import slots_of
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.upstream import is_transforming, tree_map_only


class LateCheck:
    """For a kind of block, if no probe reached it or made such a call."""

    def __init__(self, module: nn.Module, check_group: CheckGroup) -> None:
        self._whole = copy_module(
            module, lambda w: torch.empty(w.shape, dtype=w.dtype, device="meta")
        )
        self._check_group = check_group
        self._members: list[tuple[nn.Module, BareRegion]] = []
        self._seen_without_gradients: set[frozenset[object]] = set()

    def add(self, module: nn.Module, region: BareRegion) -> None:
        """Check the calls of this block too. One check serves all blocks of the kind."""
        self._members.append((module, region))
        wrap_forward(module, partial(self._around, module, region))

    def _around(
        self, module: nn.Module, region: BareRegion, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        block = region.block
        # A new kind of call runs eagerly before it is compiled.
        if torch.compiler.is_compiling() or is_transforming() or block.late_refusal is not None:
            return forward(*args, **kwargs)
        # Only a call with gradients shows which inputs need one, so such a call has the last word.
        final = torch.is_grad_enabled()
        features = features_of(module, block, Call(args, kwargs))
        is_checked = block.checked and features <= block.checked_with
        if not (is_checked or (not final and features in self._seen_without_gradients)):
            arguments = tree_map_only(Tensor, materialized, (args, kwargs))
            self._check(module, block, Call(*arguments), features)
        return forward(*args, **kwargs)

    def _check(
        self, live: nn.Module, block: Block, call: Call, features: frozenset[object]
    ) -> None:
        final = torch.is_grad_enabled()
        for path, name, value in switches_of(live, block):
            setattr(self._whole.get_submodule(path), name, value)
        try:
            with check_conditions(self._check_group.device):
                summed = check_block(self._whole, block, call, self._check_group).summed
            if block.checked and summed != block.summed:
                raise CheckFailed("other parameters work on split activations than in its check")
        except (CheckFailed, UnusableInput) as failure:
            self._give_up(block, f"on the first batch with such a call, {failure}")
            return
        if not final:
            self._seen_without_gradients.add(features)
        for module, region in self._members:
            region.block = replace(region.block, summed=summed)
            if final:
                seen = region.block.checked_with | features
                region.block = replace(region.block, checked=True, checked_with=seen)
            region.summed = slots_of(module, summed)

    def _give_up(self, block: Block, reason: str) -> None:
        if block.source is Source.USER or "" in block.styles:
            raise refusal_error(block, reason, self._check_group.ranks.size) from None
        for _, region in self._members:
            region.block = replace(region.block, late_refusal=reason)
        warnings.warn(
            f"{block.path} cannot keep its activations split: {reason}. It gathers them instead, "
            f'which is right but slow. Set "{block.path}": "replicate" in tp_plan, or give the '
            "LightningModule an example_input_array, so that this is found at start-up.",
            SlowPathWarning,
            stacklevel=2,
        )
