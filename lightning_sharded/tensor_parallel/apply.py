"""Splitting a model as its plan says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_sharded.cuts import Cut
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.mesh import Mesh
from lightning_sharded.tensor_parallel.blocks import kind_of
from lightning_sharded.tensor_parallel.check import (
    Disproved,
    UnusableInput,
    check_block,
    laboratory,
)
from lightning_sharded.tensor_parallel.layers import (
    install_split_layers,
    split_parameters_of,
)
from lightning_sharded.tensor_parallel.plan import Block, Plan
from lightning_sharded.tensor_parallel.probe import Call
from lightning_sharded.tensor_parallel.region import Region
from lightning_sharded.tensor_parallel.resolve import refusal_error
from lightning_sharded.tensor_parallel.shared import mark_for_plan
from lightning_sharded.tensor_parallel.twin import make_twin


def apply_plan(model: nn.Module, plan: Plan, mesh: Mesh) -> dict[nn.Parameter, Cut]:
    """Leave each split parameter with this rank's part. Return the dimension that each lost."""
    blocks = [(model.get_submodule(b.path), b) for b in plan.blocks if b.refusal is None]
    dims = {p: dim for pair in blocks for p, dim in split_parameters_of(*pair).items()}
    # Before any block changes, since one may hold another.
    kinds = {
        block.path: kind_of(module, block)
        for module, block in blocks
        if "" not in block.styles or not block.proved
    }
    samples = {kind: model.get_submodule(path) for path, kind in kinds.items()}
    late_checks = {kind: _LateCheck(module, mesh) for kind, module in samples.items()}
    for module, block in blocks:
        region = install_split_layers(module, block, mesh.tp.group)
        region.summed = _owners(module, block.summed)
        for name, parameter in module.named_parameters():
            # Until a check finds which are sums, a mean of all keeps the ranks' collectives alike.
            if name in block.summed or not (block.proved or parameter in dims):
                mark_for_plan(parameter, mesh.tp.group)
        if block.path in kinds:
            late_checks[kinds[block.path]].add(module, block, region)
    return {p: Cut(dim, (p.shape[dim],)) for p, dim in dims.items()}


def _owners(module: nn.Module, names: tuple[str, ...]) -> list[tuple[nn.Module, str]]:
    """Every place that holds one of these parameters."""
    wanted = {module.get_parameter(name) for name in names}
    return [
        (owner, name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in wanted
    ]


class _LateCheck:
    """Proves a kind of block on a real batch, if no probe reached it or made such a call."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self._whole = make_twin(module, lambda weight: weight.to("meta"))
        self._mesh = mesh
        self._members: list[tuple[nn.Module, Block, Region]] = []
        self._checked_without_gradients = False

    def add(self, module: nn.Module, block: Block, region: Region) -> None:
        self._members.append((module, block, region))
        wrap_forward(module, partial(self._around, block))

    def _around(
        self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Only a call with gradients shows which inputs need one, so such a call has the last word.
        call = Call(args, kwargs)
        if torch.is_grad_enabled():
            if not (block.proved and call.features() <= block.proved_with):
                self._check(block, call, final=True)
        elif not (block.proved or self._checked_without_gradients):
            self._check(block, call, final=False)
        return forward(*args, **kwargs)

    def _check(self, block: Block, call: Call, final: bool) -> None:
        try:
            with laboratory(self._mesh.device):
                summed = check_block(self._whole, block, call, self._mesh)
            if block.proved and summed != block.summed:
                raise Disproved("other parameters work on split activations than in its check")
        except (Disproved, UnusableInput) as failure:
            reason = (
                f"on the first batch that calls it so, {failure} (with an "
                "example_input_array on the "
                "LightningModule, this is found at start-up, where a guess can fall back)"
            )
            raise refusal_error(block, reason, self._mesh.layout.tp) from None
        self._checked_without_gradients = True
        for module, member, region in self._members:
            member.summed, member.proved = summed, final
            member.proved_with |= call.features() if final else set()
            region.summed = _owners(module, summed)
