"""Telling a linear layer's kind, and looking inside LoRA's wrapper around one."""

from torch import nn

from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.parallel.tensor.linears.float8 import Float8
from lightning_sharded.parallel.tensor.linears.four_bit import FourBit
from lightning_sharded.parallel.tensor.linears.plain import LinearKind, Transposed
from lightning_sharded.tensors.shards import has_own_format

PLAIN = LinearKind()
OTHER_KINDS = (Transposed(), Float8(), FourBit())


def linear_kind(layer: nn.Module) -> LinearKind:
    """Return the layer's kind. For a module that is no linear layer, that is `PLAIN` too."""
    for kind in OTHER_KINDS:
        if kind.matches(layer):
            return kind
    return PLAIN


def is_adapted(module: nn.Module) -> bool:
    """Whether it is PEFT's LoRA layer around a linear one."""
    children = dict(module.named_children())
    return {"base_layer", "lora_A", "lora_B"} <= children.keys() and is_linear(base_of(module))


def is_linear(module: nn.Module) -> bool:
    """Whether it is any of the layers that multiply by a matrix."""
    return linear_kind(module).matches(module) or is_adapted(module)


def base_of(module: nn.Module) -> nn.Module:
    """Return the layer inside a LoRA wrapper, or else the module itself."""
    return dict(module.named_children()).get("base_layer", module)


def widths_of(module: nn.Module) -> tuple[int, int]:
    """Return the widths of a linear layer's input and output."""
    base = base_of(module)
    return linear_kind(base).widths(base)


def products_of(module: nn.Module, by_outputs: bool) -> list[nn.Module]:
    """Return the plain layers to split, to split this one by its outputs or by its inputs."""
    if not is_adapted(module):
        return [module]
    return [base_of(module), *module.get_submodule("lora_B" if by_outputs else "lora_A").children()]


def dora_layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the modules with the magnitudes of a LoRA layer's DoRA adapters."""
    return list(getattr(module, "lora_magnitude_vector", {}).values()) if is_adapted(module) else []


def why_not_plain(module: nn.Module, wanted: type[nn.Module]) -> str | None:
    """Return why the module cannot be split as a `wanted`, or None if it can."""
    is_special = linear_kind(module) is not PLAIN
    exact = type(module).forward is wanted.forward or (wanted is nn.Linear and is_special)
    if not exact or "forward" in vars(module):
        return f"is a {type(module).__name__}, not a plain nn.{wanted.__name__}"
    return why_no_weight(module) if wanted is nn.Linear else None


def why_no_weight(module: nn.Module, name: str = "weight") -> str | None:
    """Return why the module has no plain parameter to split, or None if it has."""
    if not isinstance(parameter_slots(module).get(name), nn.Parameter):
        return "computes its weight from other parameters"
    if any(map(has_own_format, module.parameters(recurse=False))):
        return f"keeps its weight as a {type(getattr(module, name)).__name__}"
    return None
