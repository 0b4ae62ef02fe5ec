"""Which modules gather their weights as one."""

from collections import Counter

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A module with more of the model than this is taken apart, unless it is a layer in a stack.
LARGEST_SHARE = 0.25


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def choose_units(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Map each module that gathers to the modules whose own parameters it gathers."""
    limit = LARGEST_SHARE * _size(model)
    units: dict[nn.Module, list[nn.Module]] = {}

    def visit(module: nn.Module, in_stack: bool) -> None:
        stack = isinstance(module, CONTAINERS)
        if is_callable(module) and not stack:
            small, flat = _size(module) <= limit, not _holds_stack(module)
            # A small layer with a stack inside is a layer of experts.
            if (in_stack and (flat or small)) or (flat and small):
                units[module] = list(module.modules())
                return
            lists = (c for c in module.children() if not is_callable(c) and not list(c.children()))
            units[module] = [module, *lists]
        for child in module.children():
            visit(child, stack)

    for child in model.children():
        visit(child, in_stack=False)
    return units


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _holds_stack(module: nn.Module) -> bool:
    """Whether some container inside repeats a layer that is itself made of layers."""
    for container in module.modules():
        if isinstance(container, CONTAINERS):
            kinds = Counter(type(c) for c in container.children() if list(c.children()))
            if any(count > 1 for count in kinds.values()):
                return True
    return False
