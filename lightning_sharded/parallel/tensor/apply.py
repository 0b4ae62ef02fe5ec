"""Splitting a model as its plan says."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.checking.late_check import LateCheck
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.layers.bare_region import BareRegion
from lightning_sharded.parallel.tensor.layers.dora import unpack_for_dora
from lightning_sharded.parallel.tensor.layers.install import install_split_layers
from lightning_sharded.parallel.tensor.layers.linear import Pairing, usual_pairing
from lightning_sharded.parallel.tensor.layers.region import Region
from lightning_sharded.parallel.tensor.linears.layers import base_of, linear_kind
from lightning_sharded.parallel.tensor.plan import Block, Plan
from lightning_sharded.parallel.tensor.planning.blocks import kind_of
from lightning_sharded.parallel.tensor.shared import mark_for_plan
from lightning_sharded.parallel.tensor.slots import cut_slots, cuts_of, parameter_at, slots_of
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.upstream import current_backward

# The cut of each split parameter, and the layers that compute with such a part.
Cuts = tuple[dict[nn.Parameter, Cut], set[nn.Module]]


@dataclass
class AppliedPlan:
    """A plan, and the regions that carry it out.

    Args:
        checks_calls: Whether to check each kind of call that the check at start-up has not seen.
    """

    plan: Plan
    checks_calls: bool = True
    regions: dict[str, Region] = field(default_factory=dict)  # by the path of a block

    def current(self) -> Plan:
        """Return the plan with what the calls so far have shown, as that a block must gather."""
        running = {path: region.block for path, region in self.regions.items()}
        return replace(self.plan, blocks=tuple(running.get(b.path, b) for b in self.plan.blocks))


def planned_cuts(model: nn.Module, plan: Plan) -> Cuts:
    """Return the cut of each parameter that the plan splits, and the layers that hold those."""
    slots = {
        slot: cut
        for block in plan.blocks
        if block.refusal is None and plan.tensor_parallel_size > 1
        for slot, cut in cut_slots(model.get_submodule(block.path), block).items()
    }
    return {parameter_at(slot): cut for slot, cut in slots.items()}, {layer for layer, _ in slots}


def apply_plan(
    model: nn.Module, applied: AppliedPlan, peers: Peers, check_group: CheckGroup
) -> Cuts:
    """Make the layers compute on this rank's parts, and return the `planned_cuts`.

    The engine then cuts the parameters.
    """
    plan = applied.plan
    cuts = planned_cuts(model, plan)
    blocks = [block for block in plan.blocks if block.refusal is None and not block.exchanges]
    install_blocks(model, applied, blocks, peers, usual_pairing(peers), check_group)
    planned = {model.get_submodule(path) for path in plan.styles}
    for layer in model.modules():
        if layer not in planned and not linear_kind(base_of(layer)).stores_matrix:
            unpack_for_dora(layer)
    return cuts


def install_blocks(
    model: nn.Module,
    applied: AppliedPlan,
    planned: list[Block],
    peers: Peers,
    pairing: Pairing,
    check_group: CheckGroup,
) -> None:
    """Split these blocks' activations among `peers`."""
    blocks = [(model.get_submodule(block.path), block) for block in planned]
    # Before any block changes, since one may hold another.
    kinds = {
        block.path: kind_of(module, block)
        for module, block in blocks
        if applied.checks_calls
        and not (block.adaptation.is_guarded or ("" in block.styles and block.checked))
    }
    samples = {kind: model.get_submodule(path) for path, kind in kinds.items()}
    late_checks = {kind: LateCheck(module, check_group) for kind, module in samples.items()}
    for module, block in blocks:
        region = install_split_layers(module, block, peers, pairing)
        applied.regions[block.path] = region
        if isinstance(region, BareRegion):  # A guard adds up such gradients by itself.
            region.summed = slots_of(module, block.summed)
            if pairing.peers.size > 1:
                _mark_whole_parameters(module, block, pairing.peers)
            if block.path in kinds:
                late_checks[kinds[block.path]].add(module, region)
        wrap_forward(module, partial(_with_peers, peers, f"a call of {block.path}"))


def _mark_whole_parameters(module: nn.Module, block: Block, peers: Peers) -> None:
    cuts = cuts_of(module, block)
    for name, parameter in module.named_parameters():
        # Until a check finds which are sums, a mean of all keeps the ranks' collectives alike.
        if name in block.summed or (block.awaits_check and parameter not in cuts):
            mark_for_plan(parameter, peers.group)


def _with_peers(peers: Peers, label: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and current_backward() == -1:
        peers.barrier(label)
    return forward(*args, **kwargs)
