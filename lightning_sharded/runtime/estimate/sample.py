"""A short copy of a deep model: one block stands for a run of equal ones."""

import itertools
from dataclasses import dataclass, replace

from torch import nn

from lightning_sharded.modules.upstream import child_slots
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.probe import constant_weight
from lightning_sharded.parallel.tensor.plan import Block, Plan, Source, join, parent_of, relative_to
from lightning_sharded.parallel.tensor.planning.blocks import kind_of
from lightning_sharded.sharding.units.grouping import stacked_layers


@dataclass
class Sample:
    """A model's copy with no weights, whose modules keep their names."""

    model: nn.Module
    left_out: dict[str, list[str]]  # by the path of a block, those of the others that it stands for

    def for_all_blocks(self, plan: Plan) -> Plan:
        """Return the copy's plan, with the same entries for the blocks that were left out."""
        blocks = list(plan.blocks)
        for (kept, others), block in itertools.product(self.left_out.items(), plan.blocks):
            if f"{block.path}.".startswith(f"{kept}."):
                inner = relative_to(block.path, kept)
                blocks += [replace(block, path=join(other, inner)) for other in others]
        return replace(plan, blocks=blocks)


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
            sample.left_out[middle[0]] = middle[1:]
    return sample
