"""Between the dict that `fabric.save` and `fabric.load` take, and our checkpoint format.

Modules go to "state_dict", under their keys if there are several, and optimizers go to
"optimizer_states". Our own entry notes their keys. All else keeps its key.
"""

from collections.abc import Callable, Mapping
from typing import Any

import lightning
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_sharded.checkpoint.frozen import without_left_out
from lightning_sharded.checkpoint.names import under_key
from lightning_sharded.checkpoint.optimizer_keys import names_to_ids
from lightning_sharded.checkpoint.stored import with_all_loaded
from lightning_sharded.checkpoint.tree import OWN_KEY, STATE_KEYS
from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.stream.holders import STREAM_KEY, is_ours, leave_for_later
from lightning_sharded.data.stream.loader import StreamLoader
from lightning_sharded.data.stream.position import merged
from lightning_sharded.modules.upstream import child_slots
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.runtime.state.restore import Restore

VERSION_KEY = "pytorch-lightning_version"  # With it, a Trainer reads the weights too.
Filters = Mapping[str, Callable[[str, Any], bool]]


def _of_type(state: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(value, kind)}


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def named_together(modules: Mapping[str, nn.Module], with_keys: bool) -> nn.Module:
    """Return a module whose names are those that these modules have in a checkpoint."""
    if not with_keys:
        return next(iter(modules.values()))
    holder = nn.Module()
    child_slots(holder).update(modules)  # add_module would refuse a key such as "train".
    return holder


def _filtered(key: str, value: Any, filters: Filters) -> Any:
    if key not in filters or not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if filters[key](name, item)}


def to_checkpoint(
    state: Mapping[str, Any], filters: Filters, sharded: ShardedModel
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the checkpoint dict, and the notes for our own entry. A collective."""
    modules, optimizers = _of_type(state, nn.Module), _of_type(state, Optimizer)
    has_keys = len(modules) != 1
    checkpoint: dict[str, Any] = {VERSION_KEY: lightning.__version__, "state_dict": {}}
    for key, module in modules.items():
        with sharded.manager.naming(module):
            weights = _filtered(key, sharded.state_dict(), filters)
        if has_keys:
            checkpoint["state_dict"] |= {f"{key}.{name}": value for name, value in weights.items()}
        else:
            checkpoint["state_dict"] = weights
    with sharded.manager.naming(named_together(modules, has_keys)):
        for optimizer in optimizers.values():
            sharded.adopt_optimizer(optimizer)
            checkpoint.setdefault("optimizer_states", []).append(sharded.optimizer_state(optimizer))

    taken = {OWN_KEY, *(key for key in STATE_KEYS if checkpoint.get(key))}
    loaders = {}
    for key in (key for key in state if key not in modules and key not in optimizers):
        if key in taken:
            raise ValueError(f'The checkpoint format has a "{key}" of its own. Use another key.')
        value = state[key].state_dict() if _is_stateful(state[key]) else state[key]
        checkpoint[key] = _filtered(key, value, filters)
        if is_ours(value) or (isinstance(state[key], DataLoader) and _is_stateful(state[key])):
            states = gather_objects(value, sharded.mesh.distinct_batches.control)
            if is_ours(value):
                checkpoint[key] = {STREAM_KEY: merged([own[STREAM_KEY] for own in states])}
            else:
                loaders[key] = states
    keys = {"modules": list(modules), "optimizers": list(optimizers), "loaders": loaders}
    return checkpoint, {"fabric": keys}


class Saved:
    """An opened checkpoint, by the keys of Fabric's dict.

    Args:
        state: What it will be loaded into. That names the parts of a Trainer's checkpoint.
    """

    def __init__(self, checkpoint: dict[str, Any], state: Mapping[str, Any]) -> None:
        self.entries = dict(checkpoint)
        keys = checkpoint.get(OWN_KEY, {}).get("fabric")
        if keys is not None:
            del self.entries[OWN_KEY], self.entries[VERSION_KEY]
        else:
            keys = self._guess_keys(state)
        self._loaders = keys.get("loaders", {})
        self._has_ours = "backward_passes" in keys  # Release 0.4.0 saved Lightning's samplers.
        self._has_keys = len(keys["modules"]) > 1
        # What `torch.load` gave has the user's keys too, and may have been edited and saved again.
        if keys["modules"] or not self.entries.get("state_dict", True):
            if (weights := self.entries.pop("state_dict", None)) is not None:
                for key in keys["modules"]:
                    self.entries.setdefault(key, self._weights_of(key, weights))
        if keys["optimizers"]:
            states = self.entries.pop("optimizer_states", ())
            for key, own in zip(keys["optimizers"], states, strict=False):
                self.entries.setdefault(key, own)
        self._optimizers = keys["optimizers"]

    def _guess_keys(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Stock Fabric's files have the user's keys already."""
        modules = [key for key in _of_type(state, nn.Module) if key not in self.entries]
        optimizers = [key for key in _of_type(state, Optimizer) if key not in self.entries]
        return {
            "modules": modules if len(modules) == 1 and "state_dict" in self.entries else [],
            "optimizers": optimizers if "optimizer_states" in self.entries else [],
        }

    def _weights_of(self, key: str, weights: dict[str, Any]) -> dict[str, Any]:
        return under_key(weights, key) if self._has_keys else weights

    def load_into(self, state: dict[str, Any], strict: bool, sharded: ShardedModel) -> None:
        """Restore the objects of `state`, and replace its plain values. A collective."""
        if strict and (missing := [key for key in state if key not in self.entries]):
            raise KeyError(
                f"The state has the key {missing[0]!r}, and the checkpoint has only "
                f"{list(self.entries)}. To load the rest, set strict=False."
            )
        found = {key: value for key, value in state.items() if key in self.entries}
        modules, optimizers = _of_type(found, nn.Module), _of_type(found, Optimizer)
        if modules or optimizers:
            self._load_tensors(modules, optimizers, strict, sharded)
        for key in (key for key in found if key not in modules and key not in optimizers):
            self._load_other(key, state, sharded)

    def _load_tensors(
        self,
        modules: dict[str, nn.Module],
        optimizers: dict[str, Optimizer],
        strict: bool,
        sharded: ShardedModel,
    ) -> None:
        """All is read and checked before anything changes."""
        has_keys = self._has_keys or len(modules) != 1
        saved = {key: self.entries.pop(key) for key in modules}
        if has_keys:
            weights = {f"{key}.{n}": w for key, own in saved.items() for n, w in own.items()}
        else:
            (weights,) = saved.values()
        states = [self.entries.pop(key) for key in optimizers]
        if not modules:  # Then no parameter has a name.
            states = [names_to_ids(state) for state in states]
        restore = Restore({"state_dict": weights, "optimizer_states": states}, strict)
        for optimizer in optimizers.values():
            sharded.adopt_optimizer(optimizer)
        with sharded.manager.naming(named_together(modules, has_keys)) as manager:
            restore.read_optimizers(manager, list(optimizers.values()))
            restore.load_weights(manager)
            restore.load_optimizers(manager, list(optimizers.values()))

    def _load_other(self, key: str, state: dict[str, Any], sharded: ShardedModel) -> None:
        holder, value = state[key], with_all_loaded(self.entries.pop(key))
        ranks, states = sharded.mesh.distinct_batches, self._loaders.get(key)
        if states and len(states) == ranks.size:
            value = states[ranks.rank]
        elif states and isinstance(holder, StreamLoader) and holder.resume_at_another_size(states):
            return
        # Our sampler's state is a position in the whole epoch, which suits any number of ranks.
        elif states and not (
            isinstance(holder, RankLoader) and holder.batches is not None and self._has_ours
        ):
            warn_on_first_rank(
                f'"{key}" was saved by {len(states)} data-parallel ranks, so all now take the '
                "first one's position. The rest of its epoch may repeat and miss samples."
            )
        if is_ours(value) and isinstance(holder, DataLoader) and not isinstance(holder, RankLoader):
            leave_for_later(holder, value)
        elif _is_stateful(holder):
            holder.load_state_dict(value)
        else:
            state[key] = value

    def remainder(self) -> dict[str, Any]:
        """Return what nothing has taken. Its tensors are read when they are first used."""
        return {
            key: names_to_ids(value) if key in self._optimizers else without_left_out(value)
            for key, value in self.entries.items()
        }


def load_raw(
    checkpoint: dict[str, Any], target: nn.Module | Optimizer, strict: bool, sharded: ShardedModel
) -> None:
    """Load a bare `state_dict`, or the weights of a checkpoint, into one object. A collective."""
    saved = (
        checkpoint.get("state_dict", checkpoint) if isinstance(target, nn.Module) else checkpoint
    )
    Saved({"raw": saved}, {}).load_into({"raw": target}, strict, sharded)
