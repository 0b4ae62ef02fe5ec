"""A short copy of a deep model: one block stands for a run of equal ones."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from lightning_sharded.modules.upstream import child_slots
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.probe import constant_weight
from lightning_sharded.parallel.tensor.plan import Plan, join, parent_of, relative_to
from lightning_sharded.parallel.tensor.planning.blocks import POSITIONS
from lightning_sharded.sharding.units.grouping import stacked_layers


@dataclass
class Sample:
    """A model's copy with no weights, whose modules keep their names."""

    model: nn.Module
    left_out: dict[str, list[str]]  # by the path of a block, those of the others that it stands for

    def for_all_blocks(self, plan: Plan) -> Plan:
        """Return the copy's plan, with the same entries for the blocks that were left out."""
        blocks = [replace(b, path=path) for b in plan.blocks for path in self._paths_like(b.path)]
        whole, without_exchange = (
            {path: reason for own, reason in reasons.items() for path in self._paths_like(own)}
            for reasons in (plan.whole, plan.without_exchange)
        )
        return replace(plan, blocks=tuple(blocks), whole=whole, without_exchange=without_exchange)

    def _paths_like(self, path: str) -> Iterator[str]:
        yield path
        for kept, others in self.left_out.items():
            if f"{path}.".startswith(f"{kept}."):
                yield from (join(other, relative_to(path, kept)) for other in others)


def whole_sample(model: nn.Module) -> Sample:
    """Return a copy with all blocks."""
    copied = copy_module(model, constant_weight)
    for name, parameter in model.named_parameters():
        copied.get_parameter(name).requires_grad = parameter.requires_grad
    return Sample(copied, {})


def short_sample(model: nn.Module) -> Sample:
    """Return a copy with the first, the second and the last of each run of equal blocks."""
    sample, blocks = whole_sample(model), set(stacked_layers(model))
    paths = [path for path, module in model.named_modules() if module in blocks]

    def kind(path: str) -> object:
        return parent_of(path), _structure_of(model.get_submodule(path))

    for _, run in itertools.groupby(paths, kind):
        middle = list(run)[1:-1]
        for path in middle[1:]:
            stack, _, name = path.rpartition(".")
            del child_slots(sample.model.get_submodule(stack))[name]
            sample.left_out[middle[0]] = middle[1:]
    return sample


def _structure_of(block: nn.Module) -> object:
    """Its layers, their weights' shapes and their plain settings, but not its place."""
    weights = [(name, p.shape, p.dtype, p.requires_grad) for name, p in block.named_parameters()]
    layers = [(path, type(layer)) for path, layer in block.named_modules()]
    settings = [
        (name, value)
        for layer in block.modules()
        for name, value in vars(layer).items()
        if isinstance(value, bool | int | float | str | None) and name not in POSITIONS
    ]
    return weights, layers, settings
