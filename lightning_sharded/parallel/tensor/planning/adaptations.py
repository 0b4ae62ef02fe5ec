"""Guesses at how a block's code deals with heads, fused layers and stored sizes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_sharded.parallel.tensor.library import is_library_code
from lightning_sharded.parallel.tensor.linears.layers import widths_of
from lightning_sharded.parallel.tensor.plan import Adaptation, Block, Source, Style, join, parent_of

QUERY_HEAD_COUNTS = ("n_head", "n_heads", "nhead", "heads", "num_heads", "num_attention_heads")
KV_HEAD_COUNTS = ("n_kv_head", "n_kv_heads", "kv_heads", "num_kv_heads", "num_key_value_heads")
HEAD_COUNTS = (*QUERY_HEAD_COUNTS, *KV_HEAD_COUNTS, "n_local_heads", "n_local_kv_heads")
HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
QUERIES_PER_KV = ("num_key_value_groups", "n_rep", "num_queries_per_kv", "q_per_kv")


class Heads(NamedTuple):
    """An attention block's numbers of query heads and of KV heads."""

    queries: int
    kv: int

    def allow(self, tp: int) -> bool:
        """Whether `tp` peers can divide these heads."""
        return self.queries % tp == 0 and (self.kv % tp == 0 or tp % self.kv == 0)


def _stored_sizes(module: nn.Module, block: Block) -> Iterator[tuple[str, str, int]]:
    """The integers kept by the modules that call this block's layers: (path, name, value)."""
    callers = {parent_of(name) for name, style in block.styles.items() if style.needs_partner}
    for path in sorted(callers):
        for name, value in vars(module.get_submodule(path)).items():
            if type(value) is int and value > 0:
                yield join(path, name), name, value


def _widths(module: nn.Module, block: Block, wanted: Style) -> dict[str, int]:
    """On the split side of each layer of one style."""
    names = (name for name, style in block.styles.items() if style is wanted)
    return {name: widths_of(module.get_submodule(name))[wanted.splits_outputs] for name in names}


def heads_of(module: nn.Module, block: Block) -> Heads | None:
    """Return the block's head counts as its attributes tell them, or None if it has none."""
    if isinstance(module, nn.MultiheadAttention):
        return Heads(module.num_heads, module.num_heads)
    if not (inner := min(_widths(module, block, Style.ROWWISE).values(), default=0)):
        return None
    sizes = [(name, value) for _, name, value in _stored_sizes(module, block)]
    counts = [value for name, value in sizes if name in HEAD_COUNTS]
    counts = counts or [inner // v for name, v in sizes if name in HEAD_WIDTHS and inner % v == 0]
    if not counts:
        return None
    queries, narrowest = max(counts), min(_widths(module, block, Style.COLWISE).values())
    if len(set(counts)) == 1 and narrowest < inner and narrowest * queries % inner == 0:
        return Heads(queries, narrowest * queries // inner)
    return Heads(queries, min(counts))


def guess_adaptations(module: nn.Module, block: Block, tp: int) -> list[Adaptation]:
    """Return the adaptations that may suit the block, likeliest first. The check decides."""
    outputs = _widths(module, block, Style.COLWISE)
    if not outputs:
        return [Adaptation()]
    inners, heads = set(_widths(module, block, Style.ROWWISE).values()), heads_of(module, block)
    shared_kv = None
    if heads and heads.kv < tp:
        shared_kv = heads.kv, min(inners) // heads.queries * heads.kv
    reads_own_width = min(inners) == widths_of(module.get_submodule(next(iter(outputs))))[0]
    is_guess = block.source is Source.DATAFLOW
    guesses: list[Adaptation] = []
    for narrows_input in (False, True) if reads_own_width else (False,):
        for sections in _fused_sections(outputs, inners, shared_kv, tp):
            widths = {*outputs.values(), *inners, *(n for own in sections.values() for n in own)}
            for sizes in _own_sizes(module, block, widths, shared_kv, tp):
                count = heads.queries if heads else 0
                guess = Adaptation(
                    sizes, sections, count, shared_kv, False, is_guess, narrows_input
                )
                guesses.append(guess)
    guarded = [
        Adaptation(sections=sections, shared_kv=shared_kv, is_guarded=True)
        for sections in _fused_sections(outputs, inners, shared_kv, tp)
    ]
    # Hugging Face's code is known, and runs faster with no guard.
    is_known = is_library_code(module) and (
        heads or block.source not in (Source.USER, Source.DATAFLOW)
    )
    guesses = guesses + guarded if is_known else guarded + guesses
    return [guess for position, guess in enumerate(guesses) if guess not in guesses[:position]]


def _fused_sections(
    outputs: dict[str, int], inners: set[int], shared_kv: tuple[int, int] | None, tp: int
) -> Iterator[dict[str, tuple[int, ...]]]:
    inner = min(inners)
    odd = {name: width for name, width in outputs.items() if width not in inners}
    equal = {name: (inner,) * (width // inner) for name, width in odd.items() if width > inner}
    grouped = {name: (inner, *[(odd[name] - inner) // 2] * 2) for name in equal}
    halves = {name: (width // 2,) * 2 for name, width in odd.items()}
    # With no sections, a fused layer has the rows of each head side by side.
    schemes: list[Any] = [equal, grouped, {}, halves if len(outputs) == 2 else {}]
    for scheme in schemes:
        adds_up = all(sum(sections) == outputs[name] for name, sections in scheme.items())
        sizes = {size for sections in scheme.values() for size in sections}
        if adds_up and all(
            size % tp == 0 or (shared_kv and size == shared_kv[1]) for size in sizes
        ):
            yield scheme


def _own_sizes(
    module: nn.Module, block: Block, widths: set[int], shared_kv: tuple[int, int] | None, tp: int
) -> list[dict[str, int]]:
    kv_heads, kv_width = shared_kv or (0, 0)
    counts, wide = {}, {}
    for path, name, value in _stored_sizes(module, block):
        if name in HEAD_COUNTS:
            counts[path] = max(value // tp, 1)
        elif name in QUERIES_PER_KV and shared_kv:
            counts[path] = value * kv_heads // tp
        elif value in widths and name not in HEAD_WIDTHS:
            wide[path] = value // (kv_heads if value == kv_width else tp)
    return [counts, counts | wide, {}]
