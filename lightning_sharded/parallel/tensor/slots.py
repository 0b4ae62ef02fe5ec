"""Which of a block's parameters are cut, and how."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.parallel.tensor.experts import expert_count, stacked_weights
from lightning_sharded.parallel.tensor.linears.layers import (
    linear_kind,
    products_of,
    widths_of,
)
from lightning_sharded.parallel.tensor.linears.plain import INPUTS, OUTPUTS
from lightning_sharded.parallel.tensor.plan import Block, Style
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.upstream import as_plain_tensors
from lightning_sharded.tensors.whole.proxies import Proxy

Slot = tuple[nn.Module, str]


def cut_slots(module: nn.Module, block: Block) -> dict[Slot, Cut]:
    """Return each place in the block that holds a parameter to split, with its cut."""
    slots: dict[Slot, Cut] = {}
    for name, style in block.styles.items():
        layer = module.get_submodule(name)
        if style is Style.EXPERTS:
            slots |= {(layer, x): Cut(0, (expert_count(layer),)) for x in stacked_weights(layer)}
        elif isinstance(layer, nn.MultiheadAttention):
            slots[layer.out_proj, "weight"] = Cut(1, (layer.embed_dim,))
            slots |= {(layer, f"{x}_proj_weight"): Cut(0, (layer.embed_dim,)) for x in "qkv"}
            slots |= {
                (layer, f"in_proj_{x}"): Cut(0, (layer.embed_dim,) * 3) for x in ("weight", "bias")
            }
        elif isinstance(layer, nn.Embedding):
            slots[layer, "weight"] = Cut(0, (layer.num_embeddings,))
        elif not makes_shared_heads(layer, name, block):
            sections = sections_of(layer, name, block)
            cut = Cut(OUTPUTS if style.splits_outputs else INPUTS, sections)
            for product in products_of(layer, style.splits_outputs):
                slots[product, "weight"] = linear_kind(product).stored_cut(product, cut)
                if style.splits_outputs:
                    slots[product, "bias"] = Cut(0, sections)
    return {slot: cut for slot, cut in slots.items() if parameter_at(slot) is not None}


def parameter_at(slot: Slot) -> Any:
    """Return the parameter in the slot, or None."""
    return parameter_slots(slot[0]).get(slot[1])


class ResizeWatch:
    """Tells whether parameters still have the lengths for which they were cut."""

    def __init__(self, cuts: Mapping[Slot, Cut]) -> None:
        # By id, so that a checked copy's weights are freed at once.
        self._planned = [(slot, id(parameter_at(slot)), cut) for slot, cut in cuts.items()]

    def has_changed(self) -> bool:
        """Whether a slot holds a whole weight of another length, as after a vocabulary grew."""
        if torch.compiler.is_compiling():  # A block is compiled only where nothing has changed.
            return False
        for slot, planned, cut in self._planned:
            held = parameter_at(slot)
            # By its class, since a new length may be just that of this rank's part.
            if isinstance(held, Proxy) or (type(held) is nn.Parameter and id(held) != planned):
                with as_plain_tensors():
                    if held.shape[cut.dim] != sum(cut.sections):
                        return True
        return False


def cuts_of(module: nn.Module, block: Block) -> dict[nn.Parameter, Cut]:
    """Return the cut of each of the block's parameters that is split."""
    return {parameter_at(slot): cut for slot, cut in cut_slots(module, block).items()}


def sections_of(layer: nn.Module, name: str, block: Block) -> tuple[int, ...]:
    """Return the widths of a layer's fused sections, along its split side."""
    width = widths_of(layer)[block.styles[name].splits_outputs]
    return block.adaptation.sections.get(name, (width,))


def makes_shared_heads(layer: nn.Module, name: str, block: Block) -> bool:
    """Whether the layer makes KV heads that several peers share, and so stays whole."""
    shared = block.adaptation.shared_kv
    is_colwise = block.styles[name] is Style.COLWISE
    return shared is not None and is_colwise and shared[1] in sections_of(layer, name, block)


def slots_of(module: nn.Module, names: tuple[str, ...]) -> list[Slot]:
    """Return every place that holds one of these parameters."""
    wanted = {module.get_parameter(name) for name in names}
    return [
        (owner, name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in wanted
    ]
