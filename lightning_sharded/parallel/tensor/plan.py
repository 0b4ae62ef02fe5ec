"""A plan as data: what is split, how, and why the rest is not."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum


class PlanError(ValueError):
    """The user's `tp_plan` cannot be honoured."""


class Style(Enum):
    """How one layer is split. The values are those that `tp_plan` takes."""

    COLWISE = "colwise"
    ROWWISE = "rowwise"
    REPLICATE = "replicate"
    SHARED = "replicated_with_grad_allreduce"
    COLWISE_GATHER_OUTPUT = "colwise_gather_output"
    ROWWISE_SPLIT_INPUT = "rowwise_split_input"
    EMBEDDING_ROWWISE = "embedding_rowwise"
    HEADWISE = "headwise"
    EXPERTS = "experts"

    @property
    def splits_weights(self) -> bool:
        """Whether each peer holds only a part of the layer."""
        return self not in (Style.REPLICATE, Style.SHARED)

    @property
    def needs_partner(self) -> bool:
        """Whether activations stay split between this layer and another."""
        return self in (Style.COLWISE, Style.ROWWISE)

    @property
    def splits_outputs(self) -> bool:
        """Whether each peer computes some of the layer's output features."""
        return self in (Style.COLWISE, Style.COLWISE_GATHER_OUTPUT)


class Source(Enum):
    """Where a plan's entry comes from, in order of precedence."""

    USER = "tp_plan"
    DECLARED = "declared by the model"
    NAMES = "found by names"
    DATAFLOW = "found by data flow"
    KIND = "found by its kind"


@dataclass(frozen=True)
class Entry:
    """What a source says of one layer. A style that we do not know stays a string."""

    style: Style | str
    source: Source


@dataclass(frozen=True)
class Adaptation:
    """How a block's own code is made to work on a part of its width. Guessed, then checked."""

    sizes: Mapping[str, int] = field(default_factory=dict)  # stored ones, with this rank's values
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of fused layers
    heads: int = 0  # 0 if it is not known to have any
    # With fewer KV heads than ranks: their count and their total width. Layers that make them stay
    # whole, and each rank uses the rows of one.
    shared_kv: tuple[int, int] | None = None
    # The layers pass on a SplitTensor, so that no branch of the block's code can go wrong.
    is_guarded: bool = False
    restores_sizes: bool = False  # after each call, for code outside that reads them
    narrows_input: bool = False  # for code that takes its width from the shape of its input


@dataclass(frozen=True)
class Block:
    """Layers that are split together or not at all, and the module that calls them."""

    path: str
    source: Source
    styles: Mapping[str, Style]  # by path within the block; "" is the block itself
    adaptation: Adaptation = Adaptation()
    summed: tuple[str, ...] = ()  # whole parameters that work on split activations
    checked: bool = False
    checked_with: frozenset[object] = frozenset()  # the features of the calls that were checked
    draws: bool = False  # random numbers, for split activations
    returns_heads: bool = False  # a tensor with a dimension for the heads, beside its output
    refusal: str | None = None  # why the block stays whole
    late_refusal: str | None = None  # why it gathers activations, with its weights already split
    gathers: str | None = None  # why it does so in some calls
    exchanges: bool = False  # tokens for heads, among the context-parallel ranks

    @property
    def awaits_check(self) -> bool:
        """Whether it must still be checked on a real batch."""
        return not (self.checked or self.adaptation.is_guarded)

    def refused(self, reason: str | None) -> "Block":
        """Return the block as one that stays whole for this reason, unless it has one already."""
        return replace(self, refusal=self.refusal or reason)

    def full_path(self, layer: str) -> str:
        """Return the name in the model of one of the block's layers."""
        return join(self.path, layer)


@dataclass(frozen=True)
class Plan:
    """Print it to see what was split, how, and why the rest was not."""

    tensor_parallel_size: int
    blocks: tuple[Block, ...] = ()
    whole: Mapping[str, str] = field(default_factory=dict)  # layers in no block, with the reason
    note: str | None = None  # why nothing is planned at all
    # Under context parallelism: the attention whose layers exchange no tokens, with the reason.
    without_exchange: Mapping[str, str] = field(default_factory=dict)

    @property
    def styles(self) -> dict[str, str]:
        """The style of each layer that is split, by its full name."""
        return {
            block.full_path(layer): style.value
            for block in self.blocks
            if block.refusal is None
            for layer, style in block.styles.items()
        }

    def __str__(self) -> str:
        if self.note is not None:
            return self.note
        lines = [(block.path, _describe(block)) for block in self.blocks]
        lines += [(path, f"whole: {reason}") for path, reason in self.whole.items()]
        lines += [(path, f"no exchange: {why}") for path, why in self.without_exchange.items()]
        alike: dict[tuple[str, str], list[str]] = {}
        for path, text in lines:
            alike.setdefault((without_numbers(path), text), []).append(path)
        return "\n".join(
            f"{pattern} ({len(paths)}): {text}" if len(paths) > 1 else f"{paths[0]}: {text}"
            for (pattern, text), paths in alike.items()
        )


def _describe(block: Block) -> str:
    if block.refusal is not None:
        return f"whole: {block.refusal}"
    if block.late_refusal is not None:
        return f"weights split, activations whole: {block.late_refusal}"
    parts = []
    for layer, style in block.styles.items():
        sections = len(block.adaptation.sections.get(layer, ()))
        fused = f" in {sections} sections" if sections > 1 else ""
        parts.append(f"{layer} {style.value}{fused}".strip())
    parts += [f"{name} summed" for name in block.summed]
    if block.exchanges:
        parts.append("exchanges its tokens")
    check = "checked" if block.checked else "guarded"
    check = "to be checked on the first batch" if block.awaits_check else check
    note = f", and gathers activations since {block.gathers}" if block.gathers else ""
    return f"{', '.join(parts)} [{block.source.value}, {check}]{note}"


def without_numbers(path: str) -> str:
    """Return the path with * for each index, as in "layers.*.mlp"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def join(*paths: str) -> str:
    """Join dotted paths, of which any may be empty."""
    return ".".join(path for path in paths if path)


def parent_of(path: str) -> str:
    """Return the path without its last part."""
    return path.rpartition(".")[0]


def relative_to(path: str, ancestor: str) -> str:
    """Return the path as seen from the module at `ancestor`."""
    return path[len(ancestor) :].lstrip(".")
