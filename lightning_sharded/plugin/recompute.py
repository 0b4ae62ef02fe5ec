"""Activation checkpointing for modules that were not written for it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_sharded.engines.sharded.grouping import stacked_layers
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.tensor_parallel.sources import matching_or_error


def modules_to_recompute(model: nn.Module, setting: bool | Sequence[str]) -> list[nn.Module]:
    if setting is True:
        return require_blocks(model, "activation_checkpointing", "Name the modules instead")
    paths = [path for path, _ in model.named_modules() if path]
    matched = (
        matching_or_error(p, paths, "activation_checkpointing pattern") for p in setting or ()
    )
    return list(dict.fromkeys(model.get_submodule(path) for each in matched for path in each))


def require_blocks(model: nn.Module, option: str, fix: str) -> list[nn.Module]:
    if blocks := stacked_layers(model):
        return blocks
    raise ValueError(
        f"{option}=True found no blocks: the model has no ModuleList or Sequential of modules that "
        f"are made of layers. {fix}."
    )


def recompute_in_backward(module: nn.Module) -> None:
    wrap_forward(module, partial(_checkpointed, module))


def _checkpointed(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    names, values = list(kwargs), (*args, *kwargs.values())
    caches = {i: _snapshot(value) for i, value in enumerate(values) if _is_cache(value)}
    buffers: list[Any] = []

    def run(*given: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if buffers:
                given = tuple(
                    _snapshot(caches[i]) if i in caches else v for i, v in enumerate(given)
                )
                stack.enter_context(_running_statistics_kept(buffers[0]))
            else:
                buffers.append(_running_statistics(module))
            return forward(*given[: len(args)], **dict(zip(names, given[len(args) :], strict=True)))

    return checkpoint(run, *values, use_reentrant=False)


def _is_cache(value: object) -> bool:
    """Attention adds to a Hugging Face cache, and must find it as it was when it runs again."""
    return hasattr(value, "get_seq_length")


def _snapshot(value: Any, depth: int = 5) -> Any:
    """A copy that shares the tensors."""
    if not depth or isinstance(value, Tensor | nn.Module | type) or callable(value):
        return value
    if isinstance(value, list):
        return [_snapshot(item, depth - 1) for item in value]
    if not (isinstance(value, Mapping) or hasattr(value, "update")):
        return value
    clone: Any = copy.copy(value)
    fields = clone if isinstance(clone, dict) else getattr(clone, "__dict__", {})
    fields.update({key: _snapshot(item, depth - 1) for key, item in fields.items()})
    return clone


def _running_statistics(module: nn.Module) -> list[tuple[nn.Module, str]]:
    norms = (m for m in module.modules() if vars(m).get("track_running_stats") and m.training)
    return [(norm, name) for norm in norms for name, _ in norm.named_buffers(recurse=False)]


@contextlib.contextmanager
def _running_statistics_kept(places: list[tuple[nn.Module, str]]) -> Iterator[None]:
    """Or a BatchNorm would count each batch twice."""
    originals = [getattr(norm, name) for norm, name in places]
    try:
        for (norm, name), original in zip(places, originals, strict=True):
            setattr(norm, name, original.clone())
        yield
    finally:
        for (norm, name), original in zip(places, originals, strict=True):
            setattr(norm, name, original)
