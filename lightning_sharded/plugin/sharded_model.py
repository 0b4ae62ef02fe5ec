"""Sharding a LightningModule once, and the record of it that stays with the module."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_sharded.engines.base import Engine, EngineOptions, Unsharded
from lightning_sharded.engines.choice import create_engine, needs_sharding, parallelizes_itself
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.mesh import Mesh
from lightning_sharded.plugin import guards
from lightning_sharded.plugin.settings import Settings
from lightning_sharded.replicas import broadcast_from_first
from lightning_sharded.tensor_parallel.apply import apply_plan
from lightning_sharded.tensor_parallel.plan import Plan
from lightning_sharded.tensor_parallel.resolve import resolve_plan
from lightning_sharded.tensor_parallel.shared import SharedParameters
from lightning_sharded.upstream import current_backward

RECORD, PART_OF = "_sharded2d", "_sharded2d_part_of"


@dataclass
class ShardedModel:
    """Each Trainer call runs `setup` again, maybe with another strategy object."""

    mesh: Mesh
    settings: Settings
    plan: Plan
    engine: Engine
    shared: SharedParameters

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A module that can be copied at all is whole, and so is its copy.


def record_of(module: nn.Module) -> ShardedModel | None:
    record: ShardedModel | None = vars(module).get(RECORD)
    return record


def engine_of(module: nn.Module) -> Engine | None:
    """For the LightningModule or any module in it."""
    record: ShardedModel | None = vars(module).get(RECORD) or vars(module).get(PART_OF)
    return record.engine if record else None


def shard_model(
    model: LightningModule,
    mesh: Mesh,
    settings: Settings,
    options: EngineOptions,
) -> ShardedModel:
    """The whole order: check, equalize, plan and prove, split, shard."""
    guards.require_same_model(model, mesh)
    _materialize(model, mesh.device if parallelizes_itself(model) else torch.device("cpu"))
    source = None
    if needs_sharding(model, settings.engine, mesh, options):
        guards.run_eagerly(model, mesh)
        broadcast_from_first(model.buffers(), mesh.world.group, mesh.device)
        plan = resolve_plan(model, settings.tp_plan, mesh)
        layers = set(map(model.get_submodule, plan.styles))
        source = Unsharded(
            partial(_first_ranks_values, mesh), apply_plan(model, plan, mesh), layers
        )
    elif parallelizes_itself(model):
        settings.require_own_parallelism_allowed()
        plan = Plan(mesh.layout.tp, note="The module parallelizes itself in configure_model.")
    else:
        plan = resolve_plan(model, settings.tp_plan, mesh)
    engine = create_engine(settings.engine, model, mesh, options, source)
    for block in plan.blocks:
        if block.refusal is None:
            wrap_forward(model.get_submodule(block.path), partial(_with_peers, engine, block.path))
    shared = SharedParameters(model, mesh.tp.group, mesh.device)
    engine.after_backward.append(shared.reduce)
    record = vars(model)[RECORD] = ShardedModel(mesh, settings, plan, engine, shared)
    for module in model.modules():
        vars(module)[PART_OF] = record
    return record


def _first_ranks_values(mesh: Mesh, parameter: nn.Parameter) -> torch.Tensor:
    values = parameter.detach().to(mesh.device).contiguous()
    broadcast_from_first([values], mesh.world.group, mesh.device)
    return values


def _with_peers(engine: Engine, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if current_backward() == -1:
        engine.lockstep.meet_peers(f"a call of {path}")
    return forward(*args, **kwargs)


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Give storage and initial values to what was built on the meta device."""
    holders = {
        name: module
        for name, module in model.named_modules()
        if any(t.is_meta for t in (*module.parameters(False), *module.buffers(False)))
    }
    for name, module in holders.items():
        if not hasattr(module, "reset_parameters"):
            _refuse_meta(name or type(model).__name__)
    ties = [(n, id(p)) for n, p in model.named_parameters(remove_duplicate=False)]
    for module in holders.values():
        module.to_empty(device=device, recurse=False)
    firsts: dict[int, str] = {}
    for name, identity in ties if holders else ():
        if (first := firsts.setdefault(identity, name)) != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
    for module in holders.values():
        module.reset_parameters()


def _refuse_meta(name: str) -> NoReturn:
    raise ValueError(
        f"{name} is on the meta device and has no reset_parameters() to give it values. Add that "
        "method, or build the module on the CPU."
    )
