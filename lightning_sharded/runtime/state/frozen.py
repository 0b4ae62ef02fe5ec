"""`save_frozen=False`: leaving out of a save the weights that building the model gives again.

Being frozen at the save is not enough: an EMA teacher is, and so is a layer that was trained
earlier. So start-up notes the checksum of each frozen weight, before any checkpoint is loaded, and
a save leaves out those that still have it.

A Hugging Face model may also start with frozen weights that `from_pretrained` or PEFT has made up
or changed, such as new rows of an embedding. Where its files are at hand, only weights that are in
them are left out.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_sharded.checkpoint.export import base_model, description
from lightning_sharded.checkpoint.frozen import FROZEN, FrozenWeight, LeftOut
from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.agreement import share_errors, sums_of_each, value_of_rank
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.checksum import checksum_of, is_first_replica
from lightning_sharded.tensors.shards import has_own_format, placed_like
from lightning_sharded.tensors.upstream import local_of

# On each module: the checksum at start-up of each of its weights that a save may leave out.
_AT_START = "_sharded2d_checksums_at_start"


def note_frozen_weights(manager: ParameterManager, model: nn.Module, save_frozen: bool) -> None:
    """Note which weights a save may leave out. Call it right after sharding. A collective."""
    if save_frozen:  # A later run may take a trained part of this model, and freeze it.
        always_save(model)
        return
    mesh = manager.mesh
    with manager.writing(Label.NEW_MODEL):
        manager.drain()
        weights = _describe(model, mesh)
        comes_again = _come_again(weights, model, mesh)
    always_save(model)
    for weight in compress(weights, comes_again):
        for attributes, key in _places(model, weight):
            attributes[_AT_START][key] = weight.checksum


def always_save(model: nn.Module) -> None:
    """Note that the model's weights are no longer those that building it gives."""
    for module in model.modules():
        vars(module)[_AT_START] = {}


def _places(model: nn.Module, weight: FrozenWeight) -> list[tuple[dict[str, Any], str]]:
    """For each name of the weight, the attributes of its module and its own name there."""
    places = (name.rpartition(".") for name in weight.names)
    return [(vars(model.get_submodule(path)), key) for path, _, key in places]


def _is_as_noted(model: nn.Module, weight: FrozenWeight, if_unseen: bool) -> bool:
    return all(
        own[_AT_START].get(key) == weight.checksum if _AT_START in own else if_unseen
        for own, key in _places(model, weight)
    )


def _describe(model: nn.Module, mesh: Mesh) -> list[FrozenWeight]:
    """The frozen weights, under the model's own names. A collective."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not (weight.requires_grad or is_lazy(weight) or has_own_format(weight)):
            if weight.layout == torch.strided and not weight.is_meta:
                names[weight].append(name)
    checksums = _checksums([(weight, weight.dtype) for weight in names], mesh)
    return [
        FrozenWeight(dict.fromkeys(own, 0), tuple(weight.shape), weight.dtype, checksum)
        for (weight, own), checksum in zip(names.items(), checksums, strict=True)
    ]


def _checksums(tensors: Sequence[tuple[Tensor, torch.dtype]], mesh: Mesh) -> list[int]:
    """Those of the whole tensors, each as if cast to its dtype. A collective."""

    def own_terms() -> list[int]:
        rank = mesh.world.rank
        terms = [checksum_of(t, dtype) if is_first_replica(t, rank) else 0 for t, dtype in tensors]
        return list(map(int, terms))  # The host waits only once all are queued.

    return sums_of_each(share_errors(own_terms, mesh.world.control), mesh.world.control)


def _come_again(weights: list[FrozenWeight], model: nn.Module, mesh: Mesh) -> list[bool]:
    """Whether each weight can be had without the checkpoint. Each rank judges its share."""
    models = description.hugging_face_models(model)
    files = {path: _files_of(path, each) for path, each in models.items()}
    state = {canonical(name): value for name, value in model.state_dict().items()}

    def comes_again(weight: FrozenWeight) -> bool:
        saved = weight._replace(names=dict.fromkeys(map(canonical, weight.names), 0))
        path = base_model.path_of_model(saved.name, models)
        if path is not None and (own := files[path]) is not None:
            return own.read(saved, state) is not None
        return _is_as_noted(model, weight, if_unseen=True)

    def judge() -> list[int]:
        world = mesh.world
        return [n % world.size == world.rank and comes_again(w) for n, w in enumerate(weights)]

    verdicts = share_errors(judge, mesh.world.control)
    return list(map(bool, sums_of_each(verdicts, mesh.world.control)))


def _files_of(path: str, model: nn.Module) -> base_model.BaseFiles | None:
    with contextlib.suppress(Exception):  # Then it counts as any other model.
        if (folder := base_model.local_folder(description.source_of(model))) is not None:
            return base_model.BaseFiles(folder, path, description.describe_model(model))
    return None


def leave_out_frozen(checkpoint: dict[str, Any], model: nn.Module, mesh: Mesh) -> None:
    """Remove from the model's checkpoint what may be left out, and note that in our own entry.

    All ranks must call it, where they may use the shards.
    """
    state = checkpoint["state_dict"] = copy.copy(checkpoint.get("state_dict", {}))
    frozen = _describe(model, mesh)
    unchanged = [weight for weight in frozen if _is_as_noted(model, weight, if_unseen=False)]
    if frozen and not unchanged:
        warn_on_first_rank(
            "save_frozen=False leaves nothing out, since no frozen weight is known to be as a new "
            "model would have it. Load and freeze weights in __init__ or configure_model, and "
            "give the option to the model's first Trainer."
        )
    models = description.hugging_face_models(model) if mesh.world.rank == 0 else {}

    def must_stay() -> list[int]:
        needed = {id(p) for each in models.values() for p in description.weights_of_adapters(each)}
        # A hook may have put other values under a name, or removed it, even on one rank alone.
        pairs = ((state.get(canonical(name)), model.get_parameter(name)) for name in names)
        return [id(weight) in needed or not _is_alias(value, weight) for value, weight in pairs]

    names, control = [name for weight in unchanged for name in weight.names], mesh.world.control
    kept = dict(zip(names, sums_of_each(share_errors(must_stay, control), control), strict=True))
    positions = {name: position for position, name in enumerate(state)}
    notes = []
    for weight in unchanged:
        keys = (canonical(name) for name in weight.names if not kept[name])
        if own := {key: positions[key] for key in keys}:
            notes.append(weight._replace(names=own).as_note())
            for key in own:
                del state[key]
    sources = {p: base_model.note_of_source(description.source_of(m)) for p, m in models.items()}
    checkpoint[OWN_KEY][FROZEN] = {"weights": notes, "sources": sources}


def _is_alias(value: Any, weight: Tensor) -> bool:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (weight.shape, weight.dtype):
        return False
    first, second = local_of(value), local_of(weight)
    return (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())


def take_frozen_from_model(state: dict[str, Any], manager: ParameterManager) -> None:
    """Put the model's own weight in the place of each `LeftOut`, or raise on all ranks.

    It changes no weight. A collective.
    """
    left_out = {key: value.weight for key, value in state.items() if isinstance(value, LeftOut)}
    if not (left_out := value_of_rank(left_out, 0, manager.mesh.world.control)):
        return
    live = manager.model_state()
    for key in left_out.keys() - live.keys():  # The load is not strict.
        del state[key], left_out[key]
    checksums = _checksums([(live[key], w.dtype) for key, w in left_out.items()], manager.mesh)
    for (key, weight), checksum in zip(left_out.items(), checksums, strict=True):
        weight.require_same(key, live[key], checksum)
        # A run in a lower precision had rounded it, and a whole checkpoint would have that.
        state[key] = placed_like(live[key], local_of(live[key]).to(weight.dtype))
