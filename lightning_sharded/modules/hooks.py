"""Finding the hooks that may look at what goes in or out of a module."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_sharded.modules.upstream import call_hooks, global_call_hooks

# The hooks of Lightning's PyTorchProfiler only note the time.
_PROFILERS = ("lightning.pytorch.profilers.pytorch", "pytorch_lightning.profilers.pytorch")


def _origin_of(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def computes_weight(hook: Any) -> bool:
    """Whether it is torch's own pre-hook for pruning, weight norm or spectral norm."""
    return _origin_of(hook).startswith("torch.nn.utils.")


def _looks_at_tensors(hook: Any) -> bool:
    return not _origin_of(hook).endswith(_PROFILERS)


def is_users_hook(hook: Any) -> bool:
    """Whether it may look at what goes in or out, and is none of torch's for computing a weight."""
    return _looks_at_tensors(hook) and not computes_weight(hook)


def watching_hooks(module: nn.Module) -> list[Any]:
    """Return the module's hooks that may look at what goes in or out."""
    return [hook for hook in call_hooks(module) if _looks_at_tensors(hook)]


def is_any_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether a hook, their own or a global one, may look at what goes in or out of these."""
    hooks = [hook for module in modules for hook in call_hooks(module)] + global_call_hooks()
    return any(map(_looks_at_tensors, hooks))


def is_watched_by_user(modules: Iterable[nn.Module]) -> bool:
    """As `is_any_watched`, but torch's own hooks for computing a weight do not count."""
    hooks = [hook for module in modules for hook in call_hooks(module)] + global_call_hooks()
    return any(map(is_users_hook, hooks))


def unless_watched(block: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Return a forward for the block that is `compiled`, but eager while it has hooks inside.

    Blocks share compiled code, and torch does not check that a layer with no hooks still has none.
    """
    eager, inner = block.forward, list(block.modules())[1:]

    @functools.wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (eager if is_watched_by_user(inner) else compiled)(*args, **kwargs)

    return forward
