"""From entries per layer to blocks, and what rules a block out before anything runs."""

import inspect
import math
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.modules.upstream import BOOKKEEPING
from lightning_sharded.parallel.tensor.experts import expert_count, why_not_experts
from lightning_sharded.parallel.tensor.linears.layers import (
    linear_kind,
    products_of,
    why_no_weight,
    why_not_plain,
    widths_of,
)
from lightning_sharded.parallel.tensor.plan import (
    Block,
    Entry,
    Source,
    Style,
    parent_of,
    relative_to,
)
from lightning_sharded.parallel.tensor.planning.adaptations import heads_of
from lightning_sharded.parallel.tensor.slots import cut_slots, parameter_at
from lightning_sharded.tensors.cuts import chunk_span

POSITIONS = ("layer_idx", "layer_id", "layer_index", "layer_number", "block_idx", "block_id")


def group_into_blocks(model: nn.Module, entries: Mapping[str, Entry]) -> list[Block]:
    """Return the blocks that the entries form, in the model's order.

    A block is the smallest module with a `forward` that holds a colwise and a rowwise layer.
    """
    blocks = []
    unpaired: dict[str, list[str]] = {}
    for path, entry in entries.items():
        if isinstance(entry.style, str):
            blocks.append(Block(path, entry.source, {}, refusal=_unknown_style(entry.style)))
        elif entry.style.needs_partner:
            unpaired.setdefault(parent_of(path), []).append(path)
        elif entry.style.splits_weights:
            blocks.append(Block(path, entry.source, {"": entry.style}))
    unknown = {parent_of(block.path): block.refusal for block in blocks if block.refusal}

    for path, module in reversed(list(model.named_modules())):
        layers = unpaired.pop(path, [])
        styles = {relative_to(layer, path): Style(entries[layer].style) for layer in layers}
        if len(set(styles.values())) == 2 and type(module).forward is not nn.Module.forward:
            sources = {entries[layer].source for layer in layers}
            source = next(source for source in Source if source in sources)
            blocks.append(Block(path, source, styles))
        elif layers and _may_pair_further_up(path, layers, entries):
            unpaired.setdefault(parent_of(path), []).extend(layers)
        else:
            blocks += [_unpaired(layer, entries[layer]) for layer in layers]

    blocks = [b if b.source is Source.USER else b.refused(unknown.get(b.path)) for b in blocks]
    order = {path: position for position, (path, _) in enumerate(model.named_modules())}
    return sorted(blocks, key=lambda block: order[block.path])


def _may_pair_further_up(path: str, layers: list[str], entries: Mapping[str, Entry]) -> bool:
    # A guess whose partner the user replicated must not pair up with a stranger.
    return bool(path) and any(entries[layer].source is not Source.NAMES for layer in layers)


def _unknown_style(style: str) -> str:
    return f'the model declares the style "{style}", which is not supported'


def _unpaired(path: str, entry: Entry) -> Block:
    style = Style(entry.style)
    partner, alone = (
        ("rowwise", Style.COLWISE_GATHER_OUTPUT)
        if style is Style.COLWISE
        else ("colwise", Style.ROWWISE_SPLIT_INPUT)
    )
    refusal = (
        f"it is {style.value}, and no module's forward holds both it and a {partner} layer "
        f'(a layer that stands alone takes "{alone.value}")'
    )
    return Block(path, entry.source, {"": style}, refusal=refusal)


def obstacle(module: nn.Module, block: Block, tp: int) -> str | None:
    """Return why the layers' types or sizes rule out a split `tp` ways, or None."""
    widths = []
    for name, style in block.styles.items():
        layer = module.get_submodule(name)
        if reason := _why_unfit(layer, style):
            return f"{name or 'it'} {reason}"
        if style is Style.EXPERTS:
            if not chunk_span(count := expert_count(layer), tp - 1, tp)[1]:
                return f"it has {count} experts, which {_only(lambda n: count % n == 0)}"
        elif isinstance(layer, nn.Embedding):
            widths.append(layer.num_embeddings)
        elif style is not Style.HEADWISE:
            widths.append(widths_of(layer)[style.splits_outputs])
            for rank in range(tp):
                length = chunk_span(widths[-1], rank, tp)[1]
                if reason := linear_kind(layer).why_not_length(layer, length):
                    return reason
    for slot, cut in cut_slots(module, block).items():
        if (length := parameter_at(slot).shape[cut.dim]) != sum(cut.sections):
            return f"a {slot[1]} was resized to {length}, and its layer says {sum(cut.sections)}"

    heads = heads_of(module, block)
    if heads and not heads.allow(tp):
        found = f"{heads.queries} heads"
        if heads.kv != heads.queries:
            found += f" and {heads.kv} KV heads"
        return f"it has {found}, which {_only(heads.allow)}"
    if "" in block.styles:  # A layer that stands alone may be cut unevenly.
        empty = [width for width in widths if not chunk_span(width, tp - 1, tp)[1]]
        return f"its width of {empty[0]} would leave a rank with nothing" if empty else None
    if (uneven := [width for width in widths if width % tp]) and not (heads and heads.kv < tp):
        return f"it has a width of {uneven[0]}, which {_only(lambda n: math.gcd(*widths) % n == 0)}"
    return None


def _why_unfit(layer: nn.Module, style: Style) -> str | None:
    if style is Style.EXPERTS:
        return why_not_experts(layer)
    if style is Style.HEADWISE:
        if isinstance(layer, nn.MultiheadAttention):
            if layer.bias_k is not None or layer.add_zero_attn:
                return "uses add_bias_kv or add_zero_attn"
            if any(True for child in layer.modules() if child not in (layer, layer.out_proj)):
                return "computes its weights from other parameters"
            if reason := why_not_plain(layer.out_proj, nn.Linear):
                return f"has an out_proj that {reason}"
        return why_not_plain(layer, nn.MultiheadAttention)
    if style is Style.EMBEDDING_ROWWISE:
        takes_ids = len(inspect.signature(layer.forward).parameters) == 1
        if not (isinstance(layer, nn.Embedding) and takes_ids) or len(list(layer.parameters())) > 1:
            return f"is a {type(layer).__name__}, not a plain nn.Embedding"
        if layer.max_norm or layer.scale_grad_by_freq:
            return "uses max_norm or scale_grad_by_freq"
        return why_no_weight(layer)
    reasons = (why_not_plain(p, nn.Linear) for p in products_of(layer, style.splits_outputs))
    return next(filter(None, reasons), None)


def _only(allows: Callable[[int], bool]) -> str:
    *others, last = (str(degree) for degree in range(1, 65) if allows(degree))
    sizes = f"{', '.join(others)} or {last}" if others else last
    return f"only a tensor_parallel_size of {sizes} divides"


def kind_of(module: nn.Module, block: Block) -> object:
    """Return a key that is equal for blocks that differ only in weights and place in the stack."""
    settings = tuple(
        (
            path,
            type(part),
            name,
            _setting(value),
        )
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in (*POSITIONS, "quant_state")
        and not (name in BOOKKEEPING and isinstance(value, dict | set))
    )
    tensors = (*module.named_parameters(), *module.named_buffers())
    shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors)
    return block.source, tuple(block.styles.items()), settings, shapes


def _setting(value: Any, depth: int = 4) -> object:
    """What cannot be compared by its parts is equal only to itself."""
    if value is None or isinstance(
        value, bool | int | float | str | Enum | torch.dtype | torch.device
    ):
        return value
    if isinstance(value, Tensor | nn.Module):
        return type(value)
    parts: Any = None
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, FunctionType):
        parts = value.__code__, value.__defaults__, inspect.getclosurevars(value).nonlocals
    if parts is None or not depth:
        return id(value)
    return tuple(_setting(part, depth - 1) for part in parts)
