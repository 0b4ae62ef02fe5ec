"""The private names of `nn.Module` that we use. Each has a test."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has."""

FSDP_WRAPPER = "_fsdp_wrapped_module"
WRAPPERS = frozenset(("_orig_mod", "_checkpoint_wrapped_module", FSDP_WRAPPER, "_forward_module"))
"""The names under which torch.compile, checkpoint_wrapper, FSDP and Fabric keep the real module."""

LAYER_INITIALIZERS = ("reset_parameters", "_reset_parameters")
"""The methods by which torch's layers give their weights values."""

PRUNED_SUFFIX = "_orig"
"""What torch's pruning adds to the name of a parameter."""

_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own dict of parameters. Writing to it skips nn.Module's checks."""
    return module._parameters


def persistent_buffers(module: nn.Module) -> list[str]:
    """Return the names of the module's own buffers that its `state_dict` has."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own dict of children."""
    return module._modules


def customizes_loading(module: nn.Module) -> bool:
    """Whether user code may rename or reshape what `load_state_dict` is given."""
    for method in (type(module).load_state_dict, type(module)._load_from_state_dict):
        if not method.__module__.startswith(("torch.", "torchmetrics.")):
            return True
    known = ("torch.distributed", "lightning_sharded.modules.")
    return any(not getattr(hook, "__module__", "").startswith(known) for hook in load_hooks(module))


def load_hooks(module: nn.Module) -> list[Any]:
    """Return the functions that run before the module loads its part of a `state_dict`."""
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def call_hooks(module: nn.Module) -> list[Any]:
    """Return the module's own hooks that see its inputs, its outputs or their gradients."""
    if not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return []
    return [hook for name in _HOOK_DICTS for hook in vars(module)[name].values()]


def global_call_hooks() -> list[Any]:
    """Return the hooks that see the inputs, outputs or gradients of all modules."""
    every = vars(nn.modules.module)
    return [hook for name in _HOOK_DICTS for hook in every[f"_global{name}"].values()]


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """Return the live dicts of the hooks before and after forward: these modules', and global."""
    return _tables(modules, _HOOK_DICTS[:2])


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """As `forward_hook_tables`, with the backward hooks and with what says how each is called."""
    own = [vars(module)["_forward_pre_hooks_with_kwargs"] for module in modules]
    return own + _tables(modules, (*_HOOK_DICTS, "_forward_hooks_with_kwargs"))


def _tables(modules: Iterable[nn.Module], names: Collection[str]) -> list[dict[int, Any]]:
    own = [vars(module)[name] for module in modules for name in names]
    return own + [vars(nn.modules.module)[f"_global{name}"] for name in names]


def state_without_hooks(module: nn.Module, keeps: Callable[[Any], bool]) -> dict[str, Any]:
    """Return the module's attributes, with no call hooks but the pre-hooks that it `keeps`."""
    # A LightningModule leaves its Trainer out of its state, and a parametrized one gives none.
    state = vars(module) if is_parametrized(module) else module.__getstate__()
    kept = {key: hook for key, hook in module._forward_pre_hooks.items() if keeps(hook)}
    emptied = {name: OrderedDict[int, Any]() for name in _HOOK_DICTS}
    return state | emptied | {"_forward_pre_hooks": OrderedDict(kept), "_compiled_call_impl": None}


def skip_global_hooks(module: nn.Module) -> None:
    """From now on, a call runs the module's own pre-hooks and its forward alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for hook in module._forward_pre_hooks.values():
            hook(module, args)
        return module.forward(*args, **kwargs)

    module._compiled_call_impl = call


class Compiler(NamedTuple):
    """What a call of `torch.compile` asked for. The backend holds its mode and options."""

    backend: Any
    dynamic: bool | None

    def without_cuda_graphs(self) -> "Compiler":
        """Return the same settings, but for the replay of recorded kernels."""
        if getattr(self.backend, "compiler_name", None) == "cudagraphs":
            return self._replace(backend=torch._dynamo.lookup_backend("aot_eager"))
        config = getattr(self.backend, "config", None)
        if not (isinstance(config, dict) and config.get("triton.cudagraphs")):
            return self
        backend = copy.copy(self.backend)
        backend.config = config | {"triton.cudagraphs": False}
        return self._replace(backend=backend)


def compiler_of(module: nn.Module) -> Compiler | None:
    """Return how `torch.compile(...)` or `module.compile()` compiled this module, if one did."""
    if "_orig_mod" in module._modules:
        return compiler_in(module.dynamo_ctx)
    if module._compiled_call_impl is None:
        return None
    return compiler_in(inspect.getclosurevars(module._compiled_call_impl).nonlocals.get("self"))


def compiler_in(context: Any) -> Compiler | None:
    """Return the settings of dynamo's context, or None if it is one that turns dynamo off."""
    backend = getattr(context, "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return Compiler(backend, context._dynamic) if backend else None


def undo_compile(module: nn.Module) -> nn.Module:
    """Make a compiled module run eagerly, and return the module that does its work."""
    if "_orig_mod" not in module._modules:
        module._compiled_call_impl = None
        return module
    inner = module.get_submodule("_orig_mod")
    vars(module)["forward"] = inner.__call__
    vars(module)["dynamo_ctx"] = torch.compiler.disable(inner).dynamo_ctx  # for its copies
    return inner


def is_call_machinery(attribute: str) -> bool:
    """Whether a module's attribute of this name is torch's own, and not the user's."""
    return attribute in BOOKKEEPING or attribute == "_compiled_call_impl"


def is_extra_state(key: str) -> bool:
    """Whether a key of a `state_dict` holds what `get_extra_state` returned."""
    return key.endswith("_extra_state")


def saved_module_names(state: Mapping[str, Any]) -> Collection[str] | None:
    """Return the names of the modules that a `state_dict` came from, if it still has them."""
    return getattr(state, "_metadata", None)
