"""From a plain model to a `ShardedModel`: the stages in order, and all wiring."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.aliases import keep_aliases
from lightning_sharded.init.deferred import realize
from lightning_sharded.init.materialize import (
    first_ranks_values,
    materialize_in_place,
    prepare_values,
)
from lightning_sharded.modules.forwards import StepWrappers, wrap_forward
from lightning_sharded.modules.hooks import unless_watched
from lightning_sharded.modules.upstream import Compiler
from lightning_sharded.parallel.context.apply import ContextParallel
from lightning_sharded.parallel.context.planning import with_exchanges
from lightning_sharded.parallel.logits.heads import LazyHead, find_heads
from lightning_sharded.parallel.padding.skipping import PaddingSkipper, known_layers
from lightning_sharded.parallel.tensor.apply import AppliedPlan, apply_plan
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.parallel.tensor.planning.resolve import checker_among, resolve_plan
from lightning_sharded.parallel.tensor.shared import SharedParameters, is_marked
from lightning_sharded.runtime.checks.behaviour import require_known_behaviour
from lightning_sharded.runtime.checks.model import (
    require_same_model,
    require_shardable,
    shape_lazy_modules,
)
from lightning_sharded.runtime.options.compiling import (
    compilers_for,
    modules_to_compile,
    take_over_compilation,
)
from lightning_sharded.runtime.options.offload import Offloader
from lightning_sharded.runtime.options.precision import Dtypes
from lightning_sharded.runtime.options.recompute import (
    modules_to_recompute,
    recompute_in_backward,
    require_blocks,
)
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.options.tiles import compute_in_tiles, feed_forward_layers
from lightning_sharded.runtime.quantized import pack_weights, share_scales
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.sharding.backends.choice import ENGINES, needs_sharding, parallelizes_itself
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.sharding.options import ShardingInput
from lightning_sharded.sharding.pass_through_manager import PassThroughManager
from lightning_sharded.sharding.sharding_manager import ShardingManager
from lightning_sharded.sharding.units.grouping import stacked_layers
from lightning_sharded.sharding.weights.working import is_working
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.replicas import broadcast_from_first

NO_CAST = Dtypes()


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    settings: Settings,
    dtypes: Dtypes = NO_CAST,
    loaded: Collection[str] = (),
    compiler: Compiler | None = None,
) -> ShardedModel:
    """Split and shard a model in place. All ranks must call it, with equal models.

    Args:
        model: Its parameters are replaced, and rank 0's values win.
        loaded: The names that a checkpoint is about to fill, which need no initial values.
        compiler: The user's settings, if a front end has undone their `torch.compile(model)`.

    Raises:
        ValueError: If the model or the settings cannot work on this mesh.
    """
    options = settings.engine_options(dtypes.autocast)
    prepare_model(model, mesh, dtypes, loaded)
    shared = SharedParameters(model, mesh.tensor_parallel.group, mesh.device)
    groups = mesh.gradient_average, mesh.same_batch
    manager: ParameterManager
    step_wrappers, padding = StepWrappers(), PaddingSkipper(mesh)
    if needs_sharding(model, settings.engine, mesh, options):
        engine = ENGINES[settings.engine](mesh, options)
        lockstep = Lockstep(*groups, engine.server)
        manager = ShardingManager(model, engine, lockstep, shared.reduce, is_marked)
        plan = split_and_shard(model, manager, settings, compiler, padding)
    else:
        plan = leave_unsharded(model, mesh, settings, step_wrappers, padding)
        manager = PassThroughManager(model, mesh, Lockstep(*groups), shared.reduce)
    return ShardedModel(manager, plan, settings, shared, options, step_wrappers, padding)


def split_and_shard(
    model: nn.Module,
    manager: ShardingManager,
    settings: Settings,
    compiler: Compiler | None,
    padding: PaddingSkipper,
) -> AppliedPlan:
    """Plan the manager's model or a new part of it, and run the stages on that."""
    mesh = manager.mesh
    recomputed = modules_to_recompute(model, settings.activation_checkpointing)
    by_user = ({model: compiler} if compiler else {}) | take_over_compilation(model)
    broadcast_from_first(model.buffers(), mesh.world.group, mesh.device)
    applied = AppliedPlan(_checked_plan(model, mesh, settings))
    blocks, known = stacked_layers(model), known_layers(model)
    offloaded = _modules_to_offload(model, settings, recomputed)
    tiled = feed_forward_layers(blocks, known) if _uses_tiles(settings) else []

    def shard(cuts: Mapping[nn.Parameter, Cut], split_layers: Collection[nn.Module]) -> None:
        for layer in tiled:  # Around its split forward, and inside what leaves the padding out.
            compute_in_tiles(layer, known, mesh.device)
        # A block is compiled inside its gathers, so that the compiler sees plain tensors.
        compiled = modules_to_compile(model, applied.plan, settings, recomputed, by_user)
        compilers = compilers_for(compiled, model, applied)
        if settings.skip_padding:
            compilers = {block: partial(padding.compiled, own) for block, own in compilers.items()}
        values_of = partial(first_ranks_values, mesh)
        manager.shard(model, ShardingInput(values_of, cuts, split_layers, compilers))
        require_known_behaviour()
        if settings.skip_padding:
            padding.take_up(model, blocks, known, applied.plan)

    lockstep = manager.lockstep
    sharder = Sharder(shard, is_working, lockstep.wait_for_peers, lambda: lockstep.in_step)
    run_stages(model, mesh, settings, applied, sharder, recomputed, blocks)
    _offload(offloaded, mesh, padding)
    return applied


def _modules_to_offload(
    model: nn.Module, settings: Settings, recomputed: Sequence[nn.Module]
) -> list[nn.Module]:
    if not settings.activation_offload:
        return []
    if recomputed:
        return list(dict.fromkeys([*stacked_layers(model), *recomputed]))
    return require_blocks(model, "activation_offload", "Leave the option out")


def _uses_tiles(settings: Settings) -> bool:
    """Tiles cost one more forward pass, so they are for those who have asked for least memory."""
    recomputed = settings.activation_checkpointing
    always_recomputes = isinstance(recomputed, bool | tuple) and bool(recomputed)
    return settings.activation_offload and always_recomputes and not settings.compile


def _offload(modules: list[nn.Module], mesh: Mesh, padding: PaddingSkipper) -> None:
    """The last stage, so that it gets what a recomputation saves."""
    if modules:
        # A recomputation finds its batch's padding by the storage of its input.
        offloader = Offloader(mesh.device, padding.calls.by_input)
        for module in modules:
            offloader.take_up(module)


class Sharder(NamedTuple):
    """What the stages need of the engine. The estimates of `plan` bring their own."""

    shard: Callable[[Mapping[nn.Parameter, Cut], Collection[nn.Module]], None]
    is_averaged: Callable[[Tensor], bool]  # whether it averages this tensor's gradient
    wait_for_peers: Callable[..., None]  # as `Lockstep.wait_for_peers`
    is_in_step: Callable[[], bool]


def run_stages(
    model: nn.Module,
    mesh: Mesh,
    settings: Settings,
    applied: AppliedPlan,
    sharder: Sharder,
    recomputed: Sequence[nn.Module],
    blocks: list[nn.Module],
) -> None:
    """Split, shard and recompute, in the order in which their wrappers must nest. A collective."""
    splits = settings.sequence_parallel, settings.split_logits
    peers = Peers(mesh.tensor_parallel.group, *splits, sharder.wait_for_peers)
    # 1. Give the layers their split forwards.
    heads = find_heads(model, applied.plan, blocks, settings.split_logits)
    context = tokens = None
    if mesh.layout.cp > 1:
        context = ContextParallel(model, mesh, peers, sharder.is_averaged)
    cuts, layers = apply_plan(model, applied, peers, CheckGroup(mesh.tensor_parallel, mesh.device))
    if context is not None:
        context.split_layers(applied)
        tokens = context.tokens
    for head, is_split in heads.items():
        lazy = LazyHead(head, peers if is_split else None, sharder.is_in_step, tokens)
        wrap_forward(head, lazy, is_traceable=True)
    # 2. Cut and shard the weights, one unit at a time.
    sharder.shard(cuts, layers)
    # 3. Recompute around the gathers, so that a recomputation gathers too.
    for module in recomputed:
        recompute_in_backward(module, mesh.device)
    # 4. Split the tokens around all that, so that a recomputation keeps only this rank's.
    if context is not None:
        context.split_entries(blocks)


def _checked_plan(model: nn.Module, mesh: Mesh, settings: Settings) -> Plan:
    plan = resolve_plan(model, settings.tp_plan, mesh)
    if mesh.layout.cp == 1:
        return plan
    checker = checker_among(model, mesh.same_batch, mesh)
    return with_exchanges(model, plan, settings.tp_plan, mesh.layout, mesh.device, checker)


def prepare_model(
    model: nn.Module,
    mesh: Mesh,
    dtypes: Dtypes,
    loaded: Collection[str] = (),
) -> None:
    """Do all that comes before the stages, and refuse what cannot be sharded. A collective."""
    shape_lazy_modules(model, mesh)
    require_shardable(model, mesh)
    initialize_model(model, mesh.device, dtypes, loaded)
    pack_weights(model, mesh)
    require_same_model(model, mesh)
    share_scales(model, mesh)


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
    keep_aliases(model, device)  # after the cast, which unties them on one device too


def leave_unsharded(
    model: nn.Module,
    mesh: Mesh,
    settings: Settings,
    step_wrappers: StepWrappers,
    padding: PaddingSkipper,
) -> AppliedPlan:
    """As `split_and_shard`, for one rank or for a model that parallelizes itself."""
    recomputed = modules_to_recompute(model, settings.activation_checkpointing)
    for parameter in model.parameters():
        realize(parameter)
    if parallelizes_itself(model):
        settings.require_own_parallelism_allowed()
        note = "The module parallelizes itself in configure_model."
        return AppliedPlan(Plan(mesh.layout.tp, note=note))
    plan = resolve_plan(model, settings.tp_plan, mesh)
    blocks, known = stacked_layers(model), known_layers(model)
    offloaded = _modules_to_offload(model, settings, recomputed)
    for layer in feed_forward_layers(blocks, known) if _uses_tiles(settings) else ():
        compute_in_tiles(layer, known, mesh.device)
    for head in find_heads(model, plan, blocks, splits_logits=False):
        step_wrappers.add(head, LazyHead(head, None, lambda: step_wrappers.is_in_step))
    compile = partial(padding.compiled, torch.compile) if settings.skip_padding else torch.compile
    for block in modules_to_compile(model, plan, settings, recomputed, by_user={}):
        block.forward = unless_watched(block, compile(block.forward))
    if settings.skip_padding:
        padding.take_up(model, blocks, known, plan)
    for module in recomputed:
        recompute_in_backward(module, mesh.device)
    _offload(offloaded, mesh, padding)
    return AppliedPlan(plan)
