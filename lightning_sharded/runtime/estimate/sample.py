"""A short copy of a deep model: one block stands for a run of equal ones."""

import itertools
from dataclasses import dataclass

from torch import nn

from lightning_sharded.modules.upstream import child_slots
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.probe import constant_weight
from lightning_sharded.parallel.tensor.plan import Block, Source, parent_of
from lightning_sharded.parallel.tensor.planning.blocks import kind_of
from lightning_sharded.sharding.units.grouping import stacked_layers


@dataclass
class Sample:
    """A model's copy with no weights, whose modules keep their names."""

    model: nn.Module
    repeats: dict[str, int]  # by path, how many blocks one stands for


def whole_sample(model: nn.Module) -> Sample:
    """Return a copy with all blocks."""
    return Sample(copy_module(model, constant_weight), {})


def short_sample(model: nn.Module) -> Sample:
    """Return a copy with the first, the second and the last of each run of equal blocks."""
    sample, blocks = whole_sample(model), set(stacked_layers(model))
    paths = [path for path, module in model.named_modules() if module in blocks]

    def kind(path: str) -> object:
        block = model.get_submodule(path)
        trains = [parameter.requires_grad for parameter in block.parameters()]
        return parent_of(path), trains, kind_of(block, Block(path, Source.KIND, {}))

    for _, run in itertools.groupby(paths, kind):
        middle = list(run)[1:-1]
        for path in middle[1:]:
            stack, _, name = path.rpartition(".")
            del child_slots(sample.model.get_submodule(stack))[name]
            sample.repeats[middle[0]] = len(middle)
    return sample
