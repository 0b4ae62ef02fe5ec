"""Modules that keep the weights of all their experts stacked along dimension 0."""

import inspect
import re

from torch import nn

from lightning_sharded.parallel.tensor.library import is_library_code
from lightning_sharded.tensors.shards import has_own_format

_INDICES = re.compile("ind|idx|ids|select")


def expert_count(module: nn.Module) -> int:
    """Return how many experts the module's own stacked matrices hold, or 0 if it has none."""
    counts = {len(weight) for weight in module.parameters(recurse=False) if weight.ndim == 3}
    return counts.pop() if len(counts) == 1 else 0


def stacked_weights(module: nn.Module) -> list[str]:
    """Return the names of the module's own parameters that have an entry for each expert."""
    count = expert_count(module)
    return [name for name, p in module.named_parameters(recurse=False) if p.shape[:1] == (count,)]


def stored_counts(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the attributes that hold the number of experts, each as (its module, its name)."""
    count = expert_count(module)
    return [
        (owner, name)
        for owner in module.modules()
        for name, value in vars(owner).items()
        if type(value) is int and value == count and "expert" in name
    ]


def argument_names(module: nn.Module) -> list[str]:
    """Return the names of the arguments for the tokens, their experts and their routing weights.

    Experts that get their tokens grouped already, in equal numbers, have only the first.
    """
    names = _parameter_names(module)
    if len(names) == 3 and _INDICES.search(names[2]) and not _INDICES.search(names[1]):
        return [names[0], names[2], names[1]]
    return names


def signature_order(module: nn.Module) -> list[int]:
    """Return which of the `argument_names` goes in each position. Kernels have other names."""
    names = argument_names(module)
    return [names.index(name) for name in _parameter_names(module)]


def _parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def why_not_experts(module: nn.Module) -> str | None:
    """Return why the module cannot be split by expert, or None if it can."""
    if expert_count(module) < 2:
        return f"is a {type(module).__name__}, with no matrices that are stacked by expert"
    if len(argument_names(module)) not in (1, 3):
        return "does not take just the tokens, the indices of their experts and their weights"
    if any(map(has_own_format, module.parameters())):
        return "keeps its weights in a format of their own"
    return None


def library_experts(model: nn.Module) -> list[str]:
    """Return the paths of Hugging Face's stacked experts. Their code is known."""
    return [
        path
        for path, module in model.named_modules()
        # PEFT's wrapper computes their weights anew in each call, from the whole ones.
        if not path.endswith("base_layer")
        and "Experts" in type(module).__name__
        and why_not_experts(module) is None
        and is_library_code(module)
    ]
