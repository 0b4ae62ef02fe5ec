"""Optimizer state keyed by id or by name. Pure functions on dicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Literal

from torch import Tensor

from lightning_sharded.checkpoint.names import find_name
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.modules.upstream import FSDP_WRAPPER, PRUNED_SUFFIX, saved_module_names

# These choose a kernel and change no result, so the running optimizer's choice holds.
KERNEL_CHOICES = ("fused", "foreach", "capturable", "param_names")

OptimizerState = dict[str, Any]
Numbering = Literal["groups", "model", "unknown"]


@dataclass(frozen=True)
class LiveOptimizer:
    """What the running optimizer and its model say about names."""

    groups: Sequence[Sequence[str]]
    labels: Sequence[Sequence[str] | None]  # each group's own `param_names`
    shapes: Mapping[str, Sequence[int]]  # of all the model's parameters, in the model's order
    aliases: Mapping[str, str]  # from every name of a parameter to its first
    is_elementwise: bool  # Other optimizers keep state of any shape, such as a row of means.


def rekey(state: OptimizerState, keys: Mapping[Any, Any]) -> OptimizerState:
    """Return a copy of an optimizer's state, with each parameter's key replaced as `keys` says."""
    groups = [{**g, "params": [keys[key] for key in g["params"]]} for g in state["param_groups"]]
    return {
        **state,
        "state": {keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": groups,
    }


def _listed(state: OptimizerState) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def is_keyed_by_id(state: OptimizerState) -> bool:
    """Whether the state knows its parameters by number, and not by name."""
    return any(isinstance(key, int) for key in _listed(state))


def names_to_ids(state: OptimizerState) -> OptimizerState:
    """Return the state keyed by position in the groups, as `Optimizer.state_dict` gives it."""
    if is_keyed_by_id(state):
        return state
    return rekey(state, dict(zip(_listed(state), count())))


def with_ids(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Key the checkpoint's optimizer state by id, as stock Lightning does, and return it."""
    if isinstance(states := checkpoint.get("optimizer_states"), list):
        checkpoint["optimizer_states"] = [  # A hook may have put anything there.
            names_to_ids(own) if isinstance(own, dict) and "param_groups" in own else own
            for own in states
        ]
    return checkpoint


def numbering_of(weights: Mapping[str, Any]) -> Numbering:
    """Return how the strategy that saved these weights in a single file numbers optimizer state."""
    modules = saved_module_names(weights)
    if modules is None:  # ModelParallelStrategy, or a hook that rebuilt the dict
        return "unknown"
    return "model" if any(FSDP_WRAPPER in name for name in modules) else "groups"


def ids_to_names(
    state: OptimizerState, live: LiveOptimizer, saved_order: Sequence[str], numbering: Numbering
) -> OptimizerState:
    """Return the state keyed by name, or raise a CheckpointError if that is ambiguous.

    `saved_order` is the order of the parameters in the checkpoint's own state_dict.
    """
    ids = _listed(state)
    if all("param_names" in group or not group["params"] for group in state["param_groups"]):
        if numbering == "groups":
            return rekey(state, _by_labels(state, live))
    consecutive = ids == list(range(len(ids)))
    if numbering == "model" or (numbering == "unknown" and not consecutive):
        if (by_model := _by_model_order(state, live, saved_order)) is None:
            raise CheckpointError(
                "The checkpoint numbers its optimizer state in the model's order, and its groups "
                "hold other parameters than the optimizer's. Resume with the same groups."
            )
        return rekey(state, by_model)
    saved_order = _order_at_start(state, live, saved_order, numbering)
    by_model = _by_model_order(state, live, saved_order)
    by_groups = _by_group_order(state, live, saved_order)
    if numbering == "groups" or by_model is None or by_model == by_groups:
        return rekey(state, by_groups)
    fitting = [
        names for names in (by_groups, by_model) if not _wrong_shape(rekey(state, names), live)
    ]
    # State comes in the order of the groups. Renumbered by the model's, its ids would not ascend.
    if len(fitting) != 1 and list(state["state"]) == sorted(state["state"]):
        fitting = [by_groups]
    if len(fitting) != 1:
        clash = next(key for key in ids if by_model[key] != by_groups[key])
        raise CheckpointError(
            f"Optimizer state {clash} belongs to {by_groups[clash]} if one device or DDP saved it, "
            f"or to {by_model[clash]} if a sharded strategy did, and the file does not say which. "
            "Have that strategy save it as a folder, or load the weights alone."
        )
    return rekey(state, fitting[0])


def _order_at_start(
    state: OptimizerState, live: LiveOptimizer, saved_order: Sequence[str], numbering: Numbering
) -> Sequence[str]:
    """The model's order when the saved optimizer was made. Pruning and hooks move keys later."""
    saved = set(saved_order)
    present_order = [name for name in live.shapes if name in saved]
    orders = [saved_order, present_order]
    if numbering == "unknown":  # A hook may have rebuilt the dict, as ModelPruning's does.
        orders.reverse()
    for order in orders:
        if not _wrong_shape(rekey(state, _by_group_order(state, live, order)), live):
            return order
    return orders[0]


def _by_group_order(
    state: OptimizerState, live: LiveOptimizer, saved_order: Sequence[str]
) -> dict[int, str]:
    saved_groups = state["param_groups"]
    if len(saved_groups) != len(live.groups):
        raise CheckpointError(
            f"The checkpoint's optimizer has {len(saved_groups)} parameter groups and this one has "
            f"{len(live.groups)}. State saved by id needs the groups that it was saved with."
        )
    position = {name: i for i, name in enumerate(live.shapes)}
    saved_position = {name: i for i, name in enumerate(saved_order)}
    names: dict[int, str] = {}
    for number, (saved, group) in enumerate(zip(saved_groups, live.groups, strict=True)):
        if len(saved["params"]) != len(group):
            raise CheckpointError(
                f"Parameter group {number} has {len(saved['params'])} parameters in the checkpoint "
                f"and {len(group)} now{_first_misfit(state, saved['params'], group, live)}. State "
                "saved by id needs the groups that it was saved with."
            )
        # A group that follows the model's order did so then too, when that order may have differed.
        if saved_position.keys() >= set(group) and list(group) == sorted(
            group, key=position.__getitem__
        ):
            group = sorted(group, key=saved_position.__getitem__)
        names.update(zip(saved["params"], group, strict=True))
    return names


def _first_misfit(
    state: OptimizerState, ids: Sequence[int], group: Sequence[str], live: LiveOptimizer
) -> str:
    for key, name in zip(ids, group, strict=False):
        if _misfit(state["state"].get(key, {}), live.shapes[name]):
            return f"; they differ from {name} on"
    if len(group) > len(ids):
        return f"; none is left for {group[len(ids)]}"
    return f"; the last is {group[-1]}" if group else ""


def _by_model_order(
    state: OptimizerState, live: LiveOptimizer, saved_order: Sequence[str]
) -> dict[int, str] | None:
    names = dict(enumerate(saved_order))
    saved = [{names.get(key) for key in group["params"]} for group in state["param_groups"]]
    if saved != [set(group) for group in live.groups]:
        return None
    return {key: names[key] for key in _listed(state)}


def _by_labels(state: OptimizerState, live: LiveOptimizer) -> dict[int, str]:
    """`param_names` are as the user gave them, often relative to a submodule."""
    labelled: dict[str, list[str]] = {}
    for labels, group in zip(live.labels, live.groups, strict=True):
        for label, name in zip(labels or (), group, strict=False):
            labelled.setdefault(find_name(label, ()), []).append(name)
    names = {}
    for group in state["param_groups"]:
        for key, saved in zip(group["params"], group.get("param_names", ()), strict=True):
            label = find_name(saved, live.aliases)
            if labelled.get(label):
                names[key] = labelled[label].pop(0)
                continue
            found = {first for n, first in live.aliases.items() if f".{n}".endswith(f".{label}")}
            if label in live.aliases:
                found = {live.aliases[label]}
            elif len(found) > 1:
                found &= set(chain(*live.groups))
            if len(found) != 1:
                raise CheckpointError(
                    f'The checkpoint has optimizer state for "{saved}", which names '
                    f"{len(found)} of the model's parameters."
                )
            names[key] = found.pop()
    return names


def match_names(state: OptimizerState, live: LiveOptimizer, strict: bool) -> OptimizerState:
    """Key the state by the live model's names, and check its shapes."""
    names = {saved: find_name(saved, live.aliases) for saved in _listed(state)}
    names |= _renamed(state, names, live)
    if strict and (unknown := [name for name in names.values() if name not in live.aliases]):
        raise CheckpointError(
            f"The checkpoint has optimizer state for {unknown[0]}, which the model lacks."
        )
    named = rekey(state, {saved: live.aliases.get(name, name) for saved, name in names.items()})
    if live.is_elementwise and (problem := _wrong_shape(named, live)) is not None:
        raise CheckpointError(problem)
    return named


def _renamed(
    state: OptimizerState, names: Mapping[str, str], live: LiveOptimizer
) -> dict[str, str]:
    """The present names of the saved parameters whose names the model lacks.

    A hook may rename weights in the checkpoint. One device then finds their state by position.
    """
    unmatched = set(live.shapes) - {live.aliases.get(name) for name in names.values()}
    at_same_position = {}
    if [len(group["params"]) for group in state["param_groups"]] == list(map(len, live.groups)):
        at_same_position = dict(zip(_listed(state), chain(*live.groups), strict=True))
    unknown = {saved: name for saved, name in names.items() if name not in live.aliases}
    # Pruning comes first, since it also moves a weight behind its layer's bias.
    guesses = [(saved, name.removesuffix(PRUNED_SUFFIX)) for saved, name in unknown.items()]
    guesses += [(saved, name + PRUNED_SUFFIX) for saved, name in unknown.items()]
    guesses += [(saved, name) for saved, name in at_same_position.items() if saved in unknown]
    found: dict[str, str] = {}
    for saved, guess in guesses:
        name = live.aliases.get(guess)
        if saved in found or name is None or name not in unmatched:
            continue
        if not (live.is_elementwise and _misfit(state["state"].get(saved, {}), live.shapes[name])):
            found[saved] = name
            unmatched.remove(name)
    return found


def _misfit(values: Mapping[str, Any], shape: Sequence[int]) -> str | None:
    for key, value in values.items():
        if isinstance(value, Tensor) and value.ndim and key != "step":
            if tuple(value.shape) != tuple(shape):
                return f"has the shape {tuple(shape)}, and its {key} has {tuple(value.shape)}"
    return None


def _wrong_shape(named: OptimizerState, live: LiveOptimizer) -> str | None:
    for name in chain(*live.groups):
        if problem := _misfit(named["state"].get(name, {}), live.shapes[name]):
            return f"{name} {problem} in the checkpoint's optimizer state."
    return None


def match_groups(named: OptimizerState, groups: Sequence[Sequence[str]]) -> list[int | None]:
    """Return, for each live group, the index of the saved one whose settings it takes."""
    saved = [set(group["params"]) for group in named["param_groups"]]
    matches: list[int | None] = []
    for number, group in enumerate(groups):
        overlaps = [len(members.intersection(group)) for members in saved]
        if any(overlaps):
            matches.append(overlaps.index(max(overlaps)))
        else:
            matches.append(number if len(saved) == len(groups) else None)
    return matches


def fit_to_groups(
    named: OptimizerState, groups: Sequence[Sequence[str]], settings: Sequence[Mapping[str, Any]]
) -> OptimizerState:
    """Return the state by id, for an optimizer whose groups may have changed since."""
    fitted = []
    for group, own, match in zip(groups, settings, match_groups(named, groups), strict=True):
        saved = {} if match is None else named["param_groups"][match]
        taken = {key: value for key, value in saved.items() if key not in KERNEL_CHOICES}
        fitted.append({**own, **taken, "params": list(group)})
    dropped = set(_listed(named)) - set(chain(*groups))
    state = {key: value for key, value in named["state"].items() if key not in dropped}
    return names_to_ids({**named, "state": state, "param_groups": fitted})
