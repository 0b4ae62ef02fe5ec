"""Between a live model with its optimizers, and the canonical state in a checkpoint."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.checkpoint.frozen import LeftOut
from lightning_sharded.checkpoint.names import canonical, find_name, rekeyed
from lightning_sharded.checkpoint.optimizer_keys import (
    LiveOptimizer,
    OptimizerState,
    fit_to_groups,
    ids_to_names,
    is_keyed_by_id,
    match_names,
    numbering_of,
    rekey,
)
from lightning_sharded.checkpoint.stored import ReadBatch, StoredTensor
from lightning_sharded.checkpoint.tree import map_leaves
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.modules.four_bit import DESCRIPTION
from lightning_sharded.modules.upstream import customizes_loading, is_extra_state
from lightning_sharded.optim.local_step import is_elementwise
from lightning_sharded.optim.state import state_tensors
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.shards import is_sharded, pieces_of, placed_like
from lightning_sharded.tensors.upstream import local_of

OUTSIDE_MODEL = "optimizer_only"


def canonical_weights(manager: ParameterManager) -> dict[str, Any]:
    """Return the `state_dict` under the unwrapped names. A tied weight is one object."""
    return as_canonical(manager.model_state(), manager.model)


def as_canonical(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """As `canonical_weights`, for a `state_dict` of the model or of a copy of it."""
    state = rekeyed(state, {key: canonical(key) for key in state})
    for name, first in _aliases(model).items():
        is_alias = name != first and name in state and first in state
        if is_alias and _storage(state[name]) == _storage(state[first]):
            state[name] = state[first]  # One object is written once.
    return state


def copy_weights(manager: ParameterManager) -> dict[str, Any]:
    """Return a copy of the `state_dict`, which stays sharded."""
    return map_leaves(lambda _, v: v.clone() if isinstance(v, Tensor) else v, manager.model_state())


def copy_weights_to_host(manager: ParameterManager) -> dict[str, Any]:
    """As `copy_weights`, in host memory. A collective."""

    def copy(_: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_sharded(value):
            return placed_like(value, local_of(value).detach().to("cpu", copy=True))
        return value.detach().to("cpu", copy=True)

    manager.drain()
    weights: dict[str, Any] = map_leaves(copy, manager.model_state())
    return weights


def _storage(tensor: Tensor) -> list[int]:
    return [piece.values.data_ptr() for piece in pieces_of(tensor)]


def canonical_optimizer_state(manager: ParameterManager, optimizer: Optimizer) -> OptimizerState:
    """Return the optimizer's `state_dict`, keyed by the names of the parameters."""
    names = chain(*group_names(manager, optimizer))
    return rekey(optimizer.state_dict(), dict(enumerate(names)))


def _aliases(model: nn.Module) -> dict[str, str]:
    firsts: dict[int, str] = {}
    return {
        canonical(name): firsts.setdefault(id(parameter), canonical(name))
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }


def _named(
    manager: ParameterManager, optimizer: Optimizer
) -> tuple[list[list[str]], dict[str, Tensor]]:
    """The names in each of the optimizer's groups, and the parameter of each name."""
    parameters: dict[str, Tensor] = {canonical(n): p for n, p in manager.model.named_parameters()}
    names = {id(parameter): name for name, parameter in parameters.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    for number, parameter in enumerate(p for p in chain(*groups) if id(p) not in names):
        names[id(parameter)] = f"{OUTSIDE_MODEL}.{number}"
        parameters[names[id(parameter)]] = parameter
    return [[names[id(parameter)] for parameter in group] for group in groups], parameters


def _describe(
    manager: ParameterManager, optimizer: Optimizer
) -> tuple[LiveOptimizer, dict[str, Tensor]]:
    groups, parameters = _named(manager, optimizer)
    live = LiveOptimizer(
        groups=groups,
        labels=[group.get("param_names") for group in optimizer.param_groups],
        shapes={name: parameter.shape for name, parameter in parameters.items()},
        aliases={name: name for name in parameters} | _aliases(manager.model),
        is_elementwise=is_elementwise(optimizer),
    )
    return live, parameters


def read_weights(
    manager: ParameterManager, saved: Mapping[str, Any], strict: bool, to_host: bool = False
) -> dict[str, Any]:
    """Return this rank's share of the weights, under the live model's keys. Changes nothing."""
    live = manager.model_state()
    keys = {canonical(key): key for key in live}
    state = rekeyed(saved, {key: keys.get(find_name(key, keys), key) for key in saved})
    if not any(map(customizes_loading, manager.model.modules())):
        _require_fit(state, live, strict)
    shares: dict[tuple[int, tuple[int, ...]], Tensor] = {}
    with ReadBatch() as batch:
        for key, value in list(state.items()):
            if isinstance(value, LeftOut):
                continue
            target: Any = live.get(key)
            both = isinstance(value, Tensor) and isinstance(target, Tensor)
            if both and is_sharded(target) and value.shape == target.shape:
                tie = id(value), tuple(_storage(target))
                if tie not in shares:
                    shares[tie] = batch.share(_empty_on_host(target) if to_host else target, value)
                state[key] = shares[tie]
            else:
                state[key] = map_leaves(lambda _, leaf: batch.whole(leaf), value)
    return state


def _empty_on_host(like: Tensor) -> Tensor:
    return placed_like(like, torch.empty_like(local_of(like), device="cpu"))


def _require_fit(state: Mapping[str, Any], live: Mapping[str, Any], strict: bool) -> None:
    """`load_state_dict` finds all this too, but only after it has changed the other weights."""
    for key in (key for key in state if key in live):
        saved, own = getattr(state[key], "shape", None), getattr(live[key], "shape", None)
        if saved != own and not (is_extra_state(key) or DESCRIPTION in key):
            raise CheckpointError(
                f"{key} has the shape {tuple(own or ())}, and {tuple(saved or ())} in the "
                "checkpoint."
            )
    for odd, holder, lacker in (
        ([key for key in live if key not in state], "model", "checkpoint"),
        ([key for key in state if key not in live], "checkpoint", "model"),
    ):
        if strict and odd:
            more = f" and {len(odd) - 5} more" if len(odd) > 5 else ""
            raise CheckpointError(
                f"The {holder} has {', '.join(odd[:5])}{more}, which the {lacker} lacks. If that "
                "is meant, set `self.strict_loading = False` in the LightningModule, or pass "
                "`strict=False` to `fabric.load`."
            )


def read_optimizer_state(
    manager: ParameterManager,
    optimizer: Optimizer,
    saved: OptimizerState,
    weights: Mapping[str, Any],
    strict: bool,
) -> OptimizerState:
    """Return this rank's share of the state, by name. Changes nothing."""
    live, parameters = _describe(manager, optimizer)
    if is_keyed_by_id(saved):
        names = (live.aliases.get(find_name(key, live.aliases)) for key in weights)
        order = [name for name in dict.fromkeys(names) if name is not None]
        saved = ids_to_names(saved, live, order, numbering_of(weights))
    named = match_names(saved, live, strict)
    wanted = set(chain(*live.groups))

    def read(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if name in parameters and value.ndim and tuple(value.shape) == tuple(live.shapes[name]):
            return batch.share(parameters[name], value)
        # A mapped file must not stay in use.
        return batch.whole(value) if isinstance(value, StoredTensor) else value.clone()

    with ReadBatch() as batch:
        state = {
            name: map_leaves(lambda _, leaf, name=name: read(name, leaf), values)  # type: ignore[misc]
            for name, values in named["state"].items()
            if name in wanted or name not in live.aliases
        }
    return {**named, "state": state}


def load_optimizer_state(
    manager: ParameterManager, optimizer: Optimizer, named: OptimizerState
) -> None:
    """Load what `read_optimizer_state` returned."""
    live, _ = _describe(manager, optimizer)
    settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    # In this context, copies stay sharded.
    with manager.updating(Label.LOAD, lambda: state_tensors(optimizer)):
        optimizer.load_state_dict(fit_to_groups(named, live.groups, settings))


def group_names(manager: ParameterManager, optimizer: Optimizer) -> Sequence[Sequence[str]]:
    """Return the names of the parameters in each of the optimizer's groups."""
    return _named(manager, optimizer)[0]
