"""From a plain model to a `ShardedModel`: the stages in order, and all wiring."""

from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.deferred import realize
from lightning_sharded.init.materialize import (
    first_ranks_values,
    materialize_in_place,
    prepare_values,
)
from lightning_sharded.parallel.tensor.activations.compiled import compile_block
from lightning_sharded.parallel.tensor.apply import apply_plan
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.parallel.tensor.planning.resolve import resolve_plan
from lightning_sharded.parallel.tensor.shared import SharedParameters
from lightning_sharded.runtime.checks.model import (
    prepare_batch_norm,
    require_same_model,
    require_shardable,
    run_eagerly,
)
from lightning_sharded.runtime.compiling import blocks_to_compile
from lightning_sharded.runtime.precision import Dtypes
from lightning_sharded.runtime.recompute import modules_to_recompute, recompute_in_backward
from lightning_sharded.runtime.settings import Settings
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.sharding.backends.choice import ENGINES, needs_sharding, parallelizes_itself
from lightning_sharded.sharding.engine import Engine
from lightning_sharded.sharding.options import ShardingInput
from lightning_sharded.sharding.sharded_engine import ShardedEngine
from lightning_sharded.sharding.unmanaged_engine import UnmanagedEngine
from lightning_sharded.tensors.replicas import broadcast_from_first

NO_CAST = Dtypes()


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    settings: Settings,
    dtypes: Dtypes = NO_CAST,
    sync_batchnorm: bool = False,
    loaded: Collection[str] = (),
) -> ShardedModel:
    """Split and shard a model in place. All ranks must call it, with equal models.

    Args:
        model: Its parameters are replaced, and rank 0's values win.
        sync_batchnorm: Whether BatchNorm takes its statistics from the global batch.
        loaded: The names that a checkpoint is about to fill, which need no initial values.

    Raises:
        ValueError: If the model or the settings cannot work on this mesh.
    """
    options = settings.engine_options(dtypes.autocast)
    require_shardable(model, mesh)
    prepare_batch_norm(model, mesh, sync_batchnorm)
    initialize_model(model, mesh.device, dtypes, loaded)
    require_same_model(model, mesh)
    recomputed = modules_to_recompute(model, settings.activation_checkpointing)
    shared = SharedParameters(model, mesh.tensor_parallel.group, mesh.device)

    if needs_sharding(model, settings.engine, mesh, options):
        sharder = ENGINES[settings.engine](mesh, options)
        lockstep = Lockstep(mesh.gradient_average, mesh.tensor_parallel, sharder.server)
        peers = Peers(
            mesh.tensor_parallel.group,
            settings.sequence_parallel,
            settings.split_logits,
            lockstep.meet_peers,
        )
        run_eagerly(model, mesh)
        broadcast_from_first(model.buffers(), mesh.world.group, mesh.device)
        # 1. Plan what to split, and prove it on copies.
        plan = resolve_plan(model, settings.tp_plan, mesh)
        # 2. Give the layers their split forwards.
        cuts, split_layers = apply_plan(
            model, plan, peers, CheckGroup(mesh.tensor_parallel, mesh.device)
        )
        # 3. Choose the blocks to compile, which happens inside their gathers.
        blocks = blocks_to_compile(model, plan, recomputed) if settings.compile else set()
        compilers = dict.fromkeys(blocks, compile_block)
        # 4. Cut and shard the weights, one unit at a time.
        source = ShardingInput(partial(first_ranks_values, mesh), cuts, split_layers, compilers)
        engine: Engine = ShardedEngine(model, source, sharder, lockstep, shared.reduce)
    else:
        plan = _leave_unsharded(model, mesh, settings, recomputed)
        engine = UnmanagedEngine(
            model, mesh, Lockstep(mesh.gradient_average, mesh.tensor_parallel), shared.reduce
        )

    # 5. Recompute around the gathers, so that a recomputation gathers too.
    for module in recomputed:
        recompute_in_backward(module, mesh.device)
    return ShardedModel(engine, plan, settings, shared, options)


def initialize_model(
    model: nn.Module, device: torch.device, dtypes: Dtypes, loaded: Collection[str]
) -> None:
    """Cast the model, and give what is on the meta device its values or a way to get them."""
    if parallelizes_itself(model):
        materialize_in_place(model, device)
    else:
        prepare_values(model, dtypes.parameters, loaded)
    if dtypes.convert is not None:
        dtypes.convert(model)
    elif dtypes.parameters is not None:
        model.to(dtypes.parameters)


def _leave_unsharded(
    model: nn.Module, mesh: Mesh, settings: Settings, recomputed: list[nn.Module]
) -> Plan:
    for parameter in model.parameters():
        realize(parameter)
    if parallelizes_itself(model):
        settings.require_own_parallelism_allowed()
        return Plan(mesh.layout.tp, note="The module parallelizes itself in configure_model.")
    plan = resolve_plan(model, settings.tp_plan, mesh)
    if settings.compile:
        for block in blocks_to_compile(model, plan, recomputed):
            block.forward = torch.compile(block.forward)
    return plan
