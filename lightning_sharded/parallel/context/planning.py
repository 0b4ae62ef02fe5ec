"""Choosing the blocks that exchange their tokens, and checking them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from lightning_sharded.comm.layout import Layout
from lightning_sharded.parallel.tensor.linears.layers import dora_layers_of, is_linear
from lightning_sharded.parallel.tensor.plan import Block, Plan, PlanError, Style
from lightning_sharded.parallel.tensor.planning.adaptations import heads_of
from lightning_sharded.parallel.tensor.planning.blocks import obstacle
from lightning_sharded.parallel.tensor.planning.resolve import (
    Checker,
    check_each_kind,
    find_blocks,
    refuse_unequal_ties,
)
from lightning_sharded.parallel.tensor.planning.sources import user_entries


def with_exchanges(
    model: nn.Module,
    plan: Plan,
    user_plan: Mapping[str, Style],
    layout: Layout,
    device: torch.device,
    verdicts_on: Checker,
) -> Plan:
    """Return the tensor-parallel plan, with its attention split among all ranks with one batch.

    Args:
        verdicts_on: Checks a block among cp x tp ranks.

    Raises:
        PlanError: If no attention of the model has heads that so many ranks can divide.
    """
    found, _ = find_blocks(model, user_entries(model, user_plan), device)
    refused = {block.path for block in plan.blocks if block.refusal is not None}
    # A guard takes one kind of split activation, so a guarded MLP must exchange its tokens too.
    guarded = {b.path for b in plan.blocks if b.refusal is None and b.adaptation.is_guarded}
    blocks = [block for block in found if block.path in guarded or _is_attention(model, block)]
    _require_enough_heads(model, blocks, layout)
    blocks = [
        b if b.refusal else b.refused(_why_not(model, b, layout, b.path in refused)) for b in blocks
    ]
    blocks = check_each_kind(model, blocks, device, verdicts_on)
    exchanging = {
        block.path: replace(block, exchanges=True)
        for block in blocks
        if block.refusal is None and block.gathers is None
    }
    merged = list(({block.path: block for block in plan.blocks} | exchanging).values())
    if layout.tp > 1:  # With few KV heads, other layers are cut than at tp alone.
        merged = refuse_unequal_ties(model, merged)
    reasons = {
        block.path: block.refusal or str(block.gathers)
        for block in blocks
        if block.path not in exchanging and _is_attention(model, block)
    }
    return Plan(layout.tp, tuple(merged), plan.whole, without_exchange=reasons)


def _is_attention(model: nn.Module, block: Block) -> bool:
    if "" in block.styles or not block.styles:
        return block.styles.get("") is Style.HEADWISE
    module = model.get_submodule(block.path)
    return heads_of(module, block) is not None or "att" in type(module).__name__.lower()


def _why_not(model: nn.Module, block: Block, layout: Layout, stays_whole: bool) -> str | None:
    module = model.get_submodule(block.path)
    if "" in block.styles:
        return "nn.MultiheadAttention projects its inputs itself"
    if stays_whole:
        return "tensor parallelism leaves it whole"
    if any(dora_layers_of(module.get_submodule(name)) for name in block.styles):
        return "it has DoRA adapters"
    layers = {inner for name in block.styles for inner in module.get_submodule(name).modules()}
    if layout.tp == 1 and any(is_linear(m) and m not in layers for m in module.modules()):
        return "it has other linear layers too, which need the tokens split"
    ranks = layout.cp * layout.tp
    reason = obstacle(module, block, ranks)
    return reason and reason.replace("tensor_parallel_size", "product of cp and tp")


def _require_enough_heads(model: nn.Module, blocks: list[Block], layout: Layout) -> None:
    """A small part with too few heads, such as a vision tower, gathers its tokens instead."""
    counted = [(b.path, heads_of(model.get_submodule(b.path), b)) for b in blocks]
    with_heads = [(path, heads) for path, heads in counted if heads is not None]
    if not with_heads or any(heads.allow(layout.cp * layout.tp) for _, heads in with_heads):
        return
    path, heads = max(with_heads, key=lambda found: found[1])
    sizes = [cp for cp in range(2, heads.queries + 1) if heads.allow(cp * layout.tp)]
    raise PlanError(
        f"context_parallel_size={layout.cp} cannot split {path}: it has {heads.queries} heads and "
        f"{heads.kv} KV heads, which {layout.cp} x {layout.tp} context- and tensor-parallel ranks "
        f"cannot divide. At tensor_parallel_size={layout.tp}, use a context_parallel_size of: "
        f"{', '.join(map(str, [1, *sizes]))}."
    )
