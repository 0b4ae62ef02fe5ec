"""Activation checkpointing for modules that were not written for it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.comm.rng import replayed_rng, rng_state
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.planning.sources import matching_or_error
from lightning_sharded.runtime.memory.budget import budget_of_step
from lightning_sharded.runtime.memory.hook_replay import HookReplay
from lightning_sharded.runtime.memory.saved import BlockCall
from lightning_sharded.sharding.units.grouping import stacked_layers
from lightning_sharded.sharding.weights.earlier_weights import WeightsOfCall

ALWAYS_COPIED = 2**16  # elements
Place = tuple[nn.Module, str]


def modules_to_recompute(model: nn.Module, setting: bool | Sequence[str]) -> list[nn.Module]:
    """Return the modules that the `activation_checkpointing` setting names."""
    if setting is True or setting == "auto":
        return require_blocks(model, "activation_checkpointing", "Name the modules instead")
    paths = [path for path, _ in model.named_modules() if path]
    matched = (
        matching_or_error(p, paths, "activation_checkpointing pattern") for p in setting or ()
    )
    return list(dict.fromkeys(model.get_submodule(path) for each in matched for path in each))


def require_blocks(model: nn.Module, option: str, fix: str) -> list[nn.Module]:
    """Return the model's blocks, or raise a ValueError that names the `option` and the `fix`."""
    if blocks := stacked_layers(model):
        return blocks
    raise ValueError(
        f"{option}=True found no blocks: the model has no ModuleList or Sequential of modules that "
        f"are made of layers. {fix}."
    )


def recompute_in_backward(module: nn.Module, device: torch.device) -> None:
    """Make the module drop its activations, and compute them again in backward."""
    wrap_forward(module, partial(_checkpointed, list(module.modules()), _Buffers(module), device))


def _checkpointed(
    members: list[nn.Module],
    buffers: "_Buffers",
    device: torch.device,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    names, values = list(kwargs), (*args, *kwargs.values())
    block, budget = members[0], budget_of_step.get()
    kept = budgeted = budget.begin_call(block, values) if budget else None
    hooks = HookReplay(block, members[1:], values, device)
    if kept is None and hooks.has_hooks:  # Only the first pass shows if there can be a second.
        kept = BlockCall(0, values, on_recompute=lambda: None)
    caches = {i: _snapshot(value) for i, value in enumerate(values) if _is_cache(value)}
    before, weights, has_run = buffers.copy(), WeightsOfCall(members), False
    modes = {module: module.training for module in members}
    generators = rng_state(device)  # torch would restore neither Python's nor NumPy's.

    # A split activation remembers being gathered, so each run gets one that has not been.
    splits = {id(v): v for v in values if isinstance(v, SplitTensor) and v.has_current_part()}
    split_at = {i: id(value) for i, value in enumerate(values) if id(value) in splits}
    # Only torch's checkpoint may hold the inputs, or activation_offload could not release them.
    places = {key: (split.cut, split.peers) for key, split in splits.items()}
    values, count = tuple(v.part if id(v) in splits else v for v in values), len(args)

    def call(given: Sequence[Any]) -> Any:
        anew = {key: make_split(given[i], *places[key]) for i, key in split_at.items()}
        given = [anew[split_at[i]] if i in split_at else v for i, v in enumerate(given)]
        return forward(*given[:count], **dict(zip(names, given[count:], strict=True)))

    def run(_: Tensor, *given: Any) -> Any:
        if not has_run:
            with hooks.recording(), kept.keeping() if kept else contextlib.nullcontext():
                return call(given)
        if kept is not None:
            kept.on_recompute()
        with (
            buffers.as_they_were(before),
            weights.as_they_were(),
            _in_modes(modes),
            replayed_rng(generators, device),
            hooks.replaying(),
        ):
            return call([_snapshot(caches[i]) if i in caches else v for i, v in enumerate(given)])

    # torch restores autocast only for the device of a tensor among the arguments.
    on_device = torch.empty(0, device=device)
    output = checkpoint(run, on_device, *values, use_reentrant=False, preserve_rng_state=False)
    has_run = True
    buffers.drop_constants(before)
    if not hooks.is_repeatable:
        warn_on_first_rank(
            "activation_checkpointing keeps the activations of a block, since a hook inside it "
            "does what a second pass cannot repeat, such as writing to a weight or to the block's "
            "input. Let the hook return a new tensor instead to save that memory."
        )
    if kept is not None:
        kept.can_run_again = hooks.is_repeatable
        kept.has_recipes = hooks.is_repeatable and not hooks.may_have_written
        if budget and budgeted:
            budget.end_call(block, kept)
        else:
            kept.drop()
    return output


@contextlib.contextmanager
def _in_modes(modes: Mapping[nn.Module, bool]) -> Iterator[None]:
    """A step may call `train()` or `eval()` between a forward pass and its backward pass."""
    with contextlib.ExitStack() as undo:
        for module, is_training in modes.items():
            if module.training != is_training:
                undo.callback(setattr, module, "training", module.training)
                module.training = is_training
        yield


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


class _Buffers:
    """A forward may update its buffers, as BatchNorm does. It must do that once for each batch."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name)
            for owner in module.modules()
            for name, _ in owner.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._has_run = False

    def copy(self) -> dict[Place, Tensor]:
        found = {place: getattr(*place, None) for place in self._places}
        return {place: value.clone() for place, value in found.items() if value is not None}

    def drop_constants(self, before: dict[Place, Tensor]) -> None:
        """A large one that the first call left alone, such as a mask, is not copied again."""
        if self._has_run:
            return
        for place, value in list(before.items()):
            if value.numel() > ALWAYS_COPIED and torch.equal(value, getattr(*place)):
                self._places.remove(place)
                del before[place]
        self._has_run = True

    @contextlib.contextmanager
    def as_they_were(self, before: dict[Place, Tensor]) -> Iterator[None]:
        current = {place: getattr(*place) for place in before}
        try:
            for place, value in before.items():
                setattr(*place, value.clone())
            yield
        finally:
            for place, value in current.items():
                setattr(*place, value)
