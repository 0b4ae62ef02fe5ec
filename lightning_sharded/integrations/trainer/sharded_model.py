"""Sharding a LightningModule once, and the record of it that stays with the module."""

from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init import deferred
from lightning_sharded.init.materialize import first_ranks_values
from lightning_sharded.integrations.trainer import guards, recompute
from lightning_sharded.parallel.tensor.activations.compiled import compile_block
from lightning_sharded.parallel.tensor.apply import apply_plan
from lightning_sharded.parallel.tensor.checking.conditions import Bench
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.peer_hooks import PeerHooks
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.parallel.tensor.planning.resolve import resolve_plan
from lightning_sharded.parallel.tensor.shared import SharedParameters
from lightning_sharded.runtime.settings import Settings
from lightning_sharded.sharding.backends.choice import (
    create_engine,
    needs_sharding,
    parallelizes_itself,
)
from lightning_sharded.sharding.options import Engine, EngineOptions, Unsharded
from lightning_sharded.tensors.replicas import broadcast_from_first

RECORD, PART_OF = "_sharded2d", "_sharded2d_part_of"


@dataclass
class ShardedModel:
    """Each Trainer call runs `setup` again, maybe with another strategy object."""

    mesh: Mesh
    settings: Settings
    plan: Plan
    engine: Engine
    shared: SharedParameters
    peer_hooks: PeerHooks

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
    """The whole order: check, plan and prove, split, compile, shard, recompute."""
    guards.require_same_model(model, mesh)
    recomputed = recompute.modules_to_recompute(model, settings.activation_checkpointing)
    peers = Peers(mesh.tp.group, settings.sequence_parallel, settings.split_logits)
    source = None
    if needs_sharding(model, settings.engine, mesh, options):
        guards.run_eagerly(model, mesh)
        broadcast_from_first(model.buffers(), mesh.world.group, mesh.device)
        plan = resolve_plan(model, settings.tp_plan, mesh)
        cuts = apply_plan(model, plan, peers, Bench(mesh.tp, mesh.device))
        compiled = _blocks_to_compile(model, plan, recomputed) if settings.compile else set()
        source = Unsharded(
            partial(first_ranks_values, mesh), *cuts, dict.fromkeys(compiled, compile_block)
        )
    else:
        plan = _leave_unsharded(model, mesh, settings, recomputed)
    engine = create_engine(settings.engine, model, mesh, options, source)
    peers.meet = engine.lockstep.meet_peers
    for module in recomputed:  # Around the gather, so that a recomputation gathers too.
        recompute.recompute_in_backward(module)
    shared = SharedParameters(model, mesh.tp.group, mesh.device)
    engine.after_backward.append(shared.reduce)
    record = vars(model)[RECORD] = ShardedModel(
        mesh, settings, plan, engine, shared, PeerHooks(model, mesh)
    )
    for module in model.modules():
        vars(module)[PART_OF] = record
    return record


def _leave_unsharded(
    model: nn.Module, mesh: Mesh, settings: Settings, recomputed: list[nn.Module]
) -> Plan:
    for parameter in model.parameters():
        deferred.realize(parameter)
    if parallelizes_itself(model):
        settings.require_own_parallelism_allowed()
        return Plan(mesh.layout.tp, note="The module parallelizes itself in configure_model.")
    plan = resolve_plan(model, settings.tp_plan, mesh)
    for block in _blocks_to_compile(model, plan, recomputed) if settings.compile else ():
        block.forward = torch.compile(block.forward)
    return plan


def _blocks_to_compile(model: nn.Module, plan: Plan, recomputed: list[nn.Module]) -> set[nn.Module]:
    blocks = recompute.require_blocks(model, "compile", "Leave the option out")
    if any(set(recomputed) & set(block.modules()) - {block} for block in blocks):
        raise ValueError(
            "compile=True cannot recompute a part of a compiled block. Use "
            "activation_checkpointing=True, or patterns that name whole blocks."
        )
    unsafe = {
        model.get_submodule(block.path): block.path
        for block in plan.blocks
        if block.refusal is None and (block.draws or not block.proved)
    }
    eager = {block: unsafe[m] for block in blocks for m in block.modules() if m in unsafe}
    if eager:
        rank_zero_warn(
            f"compile=True leaves {len(eager)} of {len(blocks)} blocks eager: "
            f"{next(iter(eager.values()))} has dropout on split activations, whose masks compiled "
            "code would repeat on each rank, or its plan could not be checked at start-up."
        )
    return set(blocks) - eager.keys()
