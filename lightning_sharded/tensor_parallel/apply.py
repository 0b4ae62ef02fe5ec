"""Splitting a model as its plan says."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_sharded.cuts import Cut
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.tensor_parallel.blocks import kind_of
from lightning_sharded.tensor_parallel.check import (
    Bench,
    Disproved,
    UnusableInput,
    check_block,
    laboratory,
)
from lightning_sharded.tensor_parallel.collectives import Peers
from lightning_sharded.tensor_parallel.features import features_of, is_unknown_code, switches_of
from lightning_sharded.tensor_parallel.layers import cut_slots, install_split_layers, parameter_at
from lightning_sharded.tensor_parallel.plan import Block, Plan, Source, Style
from lightning_sharded.tensor_parallel.probe import Call
from lightning_sharded.tensor_parallel.region import Region
from lightning_sharded.tensor_parallel.resolve import refusal_error
from lightning_sharded.tensor_parallel.shared import mark_for_plan
from lightning_sharded.tensor_parallel.sources import vocabulary_layers
from lightning_sharded.tensor_parallel.split_tensor import made_whole
from lightning_sharded.tensor_parallel.twin import make_twin
from lightning_sharded.upstream import current_backward, is_transforming


def planned_cuts(model: nn.Module, plan: Plan) -> tuple[dict[nn.Parameter, Cut], set[nn.Module]]:
    """The cut of each split parameter, and the layers that compute with such a part."""
    slots = {
        slot: cut
        for block in plan.blocks
        if block.refusal is None
        for slot, cut in cut_slots(model.get_submodule(block.path), block).items()
    }
    return {parameter_at(slot): cut for slot, cut in slots.items()}, {layer for layer, _ in slots}


def output_layers(model: nn.Module, plan: Plan) -> set[str]:
    """Those that are split by vocabulary."""
    lone = {
        path for path, style in plan.styles.items() if style == Style.COLWISE_GATHER_OUTPUT.value
    }
    by_user = {block.path for block in plan.blocks if block.source is Source.USER}
    return lone & vocabulary_layers(model)[1].keys() or lone & by_user


def apply_plan(model: nn.Module, plan: Plan, peers: Peers, bench: Bench) -> None:
    """Make the layers compute on this rank's parts. The engine cuts the parameters."""
    blocks = [(model.get_submodule(b.path), b) for b in plan.blocks if b.refusal is None]
    cuts, _ = planned_cuts(model, plan)
    heads = output_layers(model, plan)
    # Before any block changes, since one may hold another.
    kinds = {
        block.path: kind_of(module, block)
        for module, block in blocks
        if not (block.fitting.is_guarded or ("" in block.styles and block.proved))
    }
    samples = {kind: model.get_submodule(path) for path, kind in kinds.items()}
    late_checks = {kind: _LateCheck(module, bench) for kind, module in samples.items()}
    for module, block in blocks:
        region = install_split_layers(module, block, peers, gives_logits=block.path in heads)
        region.summed = _owners(module, block.summed)
        for name, parameter in module.named_parameters():
            # Until a check finds which are sums, a mean of all keeps the ranks' collectives alike.
            if name in block.summed or not (block.proved or parameter in cuts):
                mark_for_plan(parameter, peers.group)
        if block.path in kinds:
            late_checks[kinds[block.path]].add(module, block, region)
        wrap_forward(module, partial(_with_peers, peers, f"a call of {block.path}"))


def _with_peers(peers: Peers, place: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and current_backward() == -1:
        peers.meet(place)
    return forward(*args, **kwargs)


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

    def __init__(self, module: nn.Module, bench: Bench) -> None:
        self._whole = make_twin(
            module, lambda w: torch.empty(w.shape, dtype=w.dtype, device="meta")
        )
        self._bench = bench
        self._members: list[tuple[nn.Module, Block, Region]] = []
        self._seen_without_gradients: set[frozenset[object]] = set()

    def add(self, module: nn.Module, block: Block, region: Region) -> None:
        self._members.append((module, block, region))
        wrap_forward(module, partial(self._around, module, block))

    def _around(
        self, module: nn.Module, block: Block, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # A new kind of call runs eagerly before it is compiled.
        if torch.compiler.is_compiling() or is_transforming() or block.late_refusal is not None:
            return forward(*args, **kwargs)
        # Only a call with gradients shows which inputs need one, so such a call has the last word.
        final = torch.is_grad_enabled()
        if final or not block.proved or is_unknown_code(module, block):
            features = features_of(module, block, Call(args, kwargs))
            is_proved = block.proved and features <= block.proved_with
            if not (is_proved or (not final and features in self._seen_without_gradients)):
                self._check(module, block, Call(*made_whole((args, kwargs))), features)
        return forward(*args, **kwargs)

    def _check(
        self, live: nn.Module, block: Block, call: Call, features: frozenset[object]
    ) -> None:
        final = torch.is_grad_enabled()
        for path, name, value in switches_of(live, block):
            setattr(self._whole.get_submodule(path), name, value)
        try:
            with laboratory(self._bench.device):
                summed = check_block(self._whole, block, call, self._bench).summed
            if block.proved and summed != block.summed:
                raise Disproved("other parameters work on split activations than in its check")
        except (Disproved, UnusableInput) as failure:
            self._give_up(block, f"on the first batch that calls it so, {failure}")
            return
        if not final:
            self._seen_without_gradients.add(features)
        for module, member, region in self._members:
            member.summed, member.proved = summed, final or member.proved
            member.proved_with |= features if final else set()
            region.summed = _owners(module, summed)

    def _give_up(self, block: Block, reason: str) -> None:
        if block.source is Source.USER or "" in block.styles:
            raise refusal_error(block, reason, self._bench.tp.size) from None
        for _, member, region in self._members:
            member.late_refusal, region.is_proved_wrong = reason, True
        warnings.warn(
            f"{block.path} cannot keep its activations split: {reason}. It gathers them instead, "
            f'which is right but slow. Set "{block.path}": "replicate" in tp_plan, or give the '
            "LightningModule an example_input_array, so that this is found at start-up.",
            stacklevel=2,
        )
