"""From entries per layer to blocks, and what rules a block out before anything runs."""

import math
from collections.abc import Iterator, Mapping

from torch import nn

from lightning_sharded.mesh import divisors
from lightning_sharded.tensor_parallel.layers import layer_type, split_dims
from lightning_sharded.tensor_parallel.plan import (
    Block,
    Entry,
    Source,
    Style,
    join,
    parent_of,
    relative_to,
)
from lightning_sharded.upstream import has_forward_hooks, parameter_slots

QUERY_HEAD_COUNTS = ("n_head", "n_heads", "nhead", "heads", "num_heads", "num_attention_heads")
KV_HEAD_COUNTS = ("n_kv_head", "n_kv_heads", "kv_heads", "num_kv_heads", "num_key_value_heads")
HEAD_COUNTS = (*QUERY_HEAD_COUNTS, *KV_HEAD_COUNTS, "n_local_heads", "n_local_kv_heads")
HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
POSITIONS = ("layer_idx", "layer_id", "layer_index", "layer_number", "block_idx", "block_id")


def group_into_blocks(model: nn.Module, entries: Mapping[str, Entry]) -> list[Block]:
    """A block is the smallest module with a `forward` that holds a colwise and a rowwise layer."""
    blocks = []
    loose: dict[str, list[str]] = {}
    for path, entry in entries.items():
        if isinstance(entry.style, str):
            blocks.append(Block(path, entry.source, {}, refusal=_unknown_style(entry.style)))
        elif entry.style.needs_partner:
            loose.setdefault(parent_of(path), []).append(path)
        elif entry.style.splits_weights:
            blocks.append(Block(path, entry.source, {"": entry.style}))
    unknown = {parent_of(block.path): block.refusal for block in blocks if block.refusal}

    for path, module in reversed(list(model.named_modules())):
        layers = loose.pop(path, [])
        styles = {relative_to(layer, path): Style(entries[layer].style) for layer in layers}
        if len(set(styles.values())) == 2 and type(module).forward is not nn.Module.forward:
            sources = {entries[layer].source for layer in layers}
            source = Source.USER if Source.USER in sources else sources.pop()
            blocks.append(Block(path, source, styles))
        elif layers and _may_pair_further_up(path, layers, entries):
            loose.setdefault(parent_of(path), []).extend(layers)
        else:
            blocks += [_unpaired(layer, entries[layer]) for layer in layers]

    for block in blocks:
        if block.source is not Source.USER and block.refusal is None:
            block.refusal = unknown.get(block.path)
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
    """Why these layers cannot be split `tp` ways, judging by their types and sizes."""
    inner = (name for name, part in module.named_modules() if name and has_forward_hooks(part))
    if hooked := next(inner, None):
        return f"a hook on {hooked} could see split activations"
    widths = []
    for name, style in block.styles.items():
        layer, subject = module.get_submodule(name), name or "it"
        wanted = layer_type(style)
        if type(layer).forward is not wanted.forward or "forward" in vars(layer):
            return f"{subject} is a {type(layer).__name__}, not a plain nn.{wanted.__name__}"
        if not isinstance(parameter_slots(layer).get("weight"), nn.Parameter):
            return f"{subject} computes its weight from other parameters"
        if isinstance(layer, nn.Embedding) and (layer.max_norm or layer.scale_grad_by_freq):
            return f"{subject} uses max_norm or scale_grad_by_freq"
        widths.append(layer.get_parameter("weight").shape[split_dims(style)["weight"]])

    counts = sorted(_head_counts(module, block), reverse=True)
    if any(count % tp for count in counts):
        found = f"{counts[0]} heads" + (f" and {counts[-1]} KV heads" if len(counts) > 1 else "")
        return f"it has {found}, which {_only(math.gcd(*counts))}"
    if uneven := [width for width in widths if width % tp]:
        return f"it has a width of {uneven[0]}, which {_only(math.gcd(*widths))}"
    return None


def _only(common: int) -> str:
    *others, last = (str(degree) for degree in divisors(common) if degree <= 64)
    return (
        f"only a tensor_parallel_size of {', '.join(others)}{' or ' * bool(others)}{last} divides"
    )


def _stored_sizes(module: nn.Module, block: Block) -> Iterator[tuple[str, str, int]]:
    """The integers kept by the modules that call this block's layers: (path, name, value)."""
    callers = {parent_of(name) for name, style in block.styles.items() if style.needs_partner}
    for path in sorted(callers):
        for name, value in vars(module.get_submodule(path)).items():
            if type(value) is int and value > 0:
                yield join(path, name), name, value


def _split_widths(module: nn.Module, block: Block) -> set[int]:
    colwise = (name for name, style in block.styles.items() if style is Style.COLWISE)
    return {module.get_parameter(join(name, "weight")).shape[0] for name in colwise}


def _head_counts(module: nn.Module, block: Block) -> set[int]:
    sizes = list(_stored_sizes(module, block))
    if stored := {value for _, name, value in sizes if name in HEAD_COUNTS}:
        return stored
    return {
        width // value
        for _, name, value in sizes
        if name in HEAD_WIDTHS
        for width in _split_widths(module, block)
        if width % value == 0
    }


def sizes_to_divide(module: nn.Module, block: Block) -> list[tuple[str, ...]]:
    """Guesses at which stored sizes describe split activations, likeliest first."""
    sizes, widths = list(_stored_sizes(module, block)), _split_widths(module, block)
    heads = tuple(path for path, name, _ in sizes if name in HEAD_COUNTS)
    wide = tuple(p for p, name, value in sizes if value in widths and name not in HEAD_COUNTS)
    return list(dict.fromkeys([heads, heads + wide, ()]))


def kind_of(module: nn.Module, block: Block) -> object:
    """Equal for blocks that differ only in their weights and their place in the stack."""
    settings = tuple(
        (path, type(part), name, _setting(value))
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in POSITIONS
    )
    shapes = tuple((name, p.shape, p.dtype) for name, p in module.named_parameters())
    return block.source, tuple(block.styles.items()), settings, shapes


def _setting(value: object) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):  # hooks, among others
        return len(value)
    return getattr(value, "__code__", None) or getattr(value, "__qualname__", type(value))
