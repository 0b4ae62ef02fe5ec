"""Initial values for what was built on the meta device, with none of the weights made yet."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.init.aliases import find_aliases
from lightning_sharded.init.deferred import Draws, deferring, was_initialized, without_values
from lightning_sharded.modules.upstream import LAYER_INITIALIZERS, parameter_slots
from lightning_sharded.tensors.upstream import version_of

# The initializers of whole models: Hugging Face's, then timm's and torchtitan's.
MODEL_INITIALIZERS = ("initialize_weights", "init_weights")


def has_meta_tensors(model: nn.Module) -> bool:
    """Whether any parameter or buffer is on the meta device."""
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def initialize_meta(model: nn.Module, loaded: Collection[str] = ()) -> None:
    """Run the model's own initializers. `loaded` names what a file is about to fill."""
    if not has_meta_tensors(model):
        return
    _require_no_aliases(model)
    holders = {m for m in model.modules() if any(t.is_meta for t in _own_tensors(m))}
    wholly = {m for m in model.modules() if {p.is_meta for p in m.parameters()} == {True}}
    with torch.device("cpu"):
        blanks = _replace_meta_tensors(model)
        with deferring(Draws.ONE_SEED), torch.no_grad():
            _initialize(model, holders | wholly, wholly, seen=set())
    state = model.state_dict(keep_vars=True)
    filled = {id(tensor) for name, tensor in state.items() if name in loaded}
    named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    for path, module in model.named_modules():
        named += [(f"{path}.{n}", v) for n, v in vars(module).items() if isinstance(v, Tensor)]
    for name, tensor in named:
        if id(tensor) not in filled and _is_unset(tensor, blanks):
            raise ValueError(
                f"{name} is on the meta device, and no reset_parameters() or init_weights() gives "
                "it values. Set it in such a method, or build the model in configure_model "
                "without the meta device, which takes no more memory."
            )


def _require_no_aliases(model: nn.Module) -> None:
    for aliases in find_aliases(model):
        first, second, *_ = aliases
        if aliases[first].is_meta:
            raise ValueError(
                f"{first} and {second} share their memory on the meta device, and giving them "
                "values would untie them. Tie layers by one Parameter, as in `head.weight = "
                "embedding.weight`, or build the model in configure_model without the meta device."
            )


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _replace_meta_tensors(model: nn.Module) -> dict[Tensor, int]:
    """Ties hold. Returns the tensors that got storage, each with its count of writes."""
    new: dict[Tensor, Tensor] = {}
    blanks: dict[Tensor, int] = {}
    for old in (*model.parameters(), *model.buffers()):
        if old.is_meta and isinstance(old, nn.Parameter) and old.is_floating_point():
            new[old] = without_values(old.shape, old.dtype, old.requires_grad)
        elif old.is_meta:
            blank = torch.full(
                old.shape, torch.nan if old.is_floating_point() else 0, dtype=old.dtype
            )
            new[old] = nn.Parameter(blank, False) if isinstance(old, nn.Parameter) else blank
            blanks[new[old]] = version_of(blank)
        if old.is_meta:
            vars(new[old]).update(vars(old))
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False, remove_duplicate=False):
            parameter_slots(module)[name] = new.get(old, old)  # type: ignore[assignment]
        for name, old in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, new.get(old, old))
    return blanks


def _initialize(
    module: nn.Module, holders: set[nn.Module], wholly: set[nn.Module], seen: set[nn.Module]
) -> None:
    seen.add(module)
    # Last first, so that a tied weight ends as the layer that made it wants it.
    for child in reversed(list(module.children())):
        if child not in seen:
            _initialize(child, holders, wholly, seen)
    for methods, allowed in ((LAYER_INITIALIZERS, holders), (MODEL_INITIALIZERS, wholly)):
        own = next((name for name in methods if hasattr(type(module), name)), None)
        if own is not None and module in allowed:
            _call(module, getattr(module, own))


def _call(module: nn.Module, initializer: Callable[..., Any]) -> None:
    parameters = inspect.signature(initializer).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if not required:
        initializer()
    elif required in (["m"], ["module"], ["layer"]):  # written for `apply`
        module.apply(initializer)


def _is_unset(tensor: Tensor, blanks: dict[Tensor, int]) -> bool:
    if tensor not in blanks:
        return tensor.is_meta or not was_initialized(tensor)
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and version_of(tensor) == blanks[tensor] and not tensor.any()
