"""Which modules are compiled: for `compile=True`, and in place of the user's `torch.compile`.

A graph of the whole model would need all weights at once. So each block is compiled by itself,
inside its gather.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.modules.upstream import Compiler, compiler_of, undo_compile
from lightning_sharded.parallel.tensor.activations.backend import compile_block
from lightning_sharded.parallel.tensor.apply import AppliedPlan
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.options.recompute import require_blocks
from lightning_sharded.runtime.options.settings import Settings, obstacle_to_compiling
from lightning_sharded.sharding.units.grouping import choose_units, is_callable, stacked_layers

Compilers = Mapping[nn.Module, Compiler | None]  # None stands for torch's defaults.


def take_over_compilation(model: nn.Module) -> dict[nn.Module, Compiler | None]:
    """Undo the user's `torch.compile` on modules with weights, and return how each was compiled."""
    return {
        undo_compile(module): compiler
        for module in model.modules()
        if list(module.parameters()) and (compiler := compiler_of(module)) is not None
    }


def modules_to_compile(
    model: nn.Module,
    plan: Plan,
    settings: Settings,
    recomputed: list[nn.Module],
    by_user: Compilers,
) -> Compilers:
    """Return the modules to compile, of which none holds another. Warn of those that stay eager.

    Raises:
        ValueError: For `compile=True`, if the model has no blocks or a part of one is `recomputed`.
    """
    wanted: dict[nn.Module, Compiler | None] = {}
    if settings.compile:
        wanted = dict.fromkeys(require_blocks(model, "compile", "Leave the option out"))
        if any(_is_partly_recomputed(block, recomputed) for block in wanted):
            raise ValueError(
                "compile=True cannot recompute a part of a compiled block. Use "
                "activation_checkpointing=True, or patterns that name whole blocks."
            )
    if by_user and (obstacle := obstacle_to_compiling()):
        warn_on_first_rank(
            f"The model runs eagerly, though you compiled it. {obstacle}", SlowPathWarning
        )
        return {}
    blocks = set(stacked_layers(model)) if by_user else set()
    for module, compiler in by_user.items():
        for part in _parts_to_compile(module, blocks, model):
            wanted[_with_its_unit(_outside_split_blocks(part, model, plan), model)] = compiler
    inner = {child for module in wanted for child in module.modules() if child is not module}
    outermost = [module for module in wanted if module not in inner]
    eager = _left_eager(outermost, model, plan, recomputed)
    return {module: wanted[module] for module in outermost if module not in eager}


def compilers_for(
    modules: Compilers, model: nn.Module, applied: AppliedPlan
) -> dict[nn.Module, Callable[[Any], Any]]:
    """Return the function that compiles each module's forward, once the plan has been applied."""
    splitting = {
        model.get_submodule(path): region.peers
        for path, region in applied.regions.items()
        if region.peers.splits_sequence
    }
    compilers: dict[nn.Module, Callable[[Any], Any]] = {}
    for module, compiler in modules.items():
        peers = next((splitting[inner] for inner in module.modules() if inner in splitting), None)
        compilers[module] = partial(compile_block, compiler=compiler, sequence=peers)
    return compilers


def _parts_to_compile(
    module: nn.Module, blocks: set[nn.Module], model: nn.Module
) -> Iterator[nn.Module]:
    """Its blocks, or else the largest modules that can be called."""
    if own := [inner for inner in module.modules() if inner in blocks]:
        yield from own
    elif module is not model and is_callable(module):
        yield module
    else:
        for child in module.children():
            yield from _parts_to_compile(child, blocks, model)


def _outside_split_blocks(module: nn.Module, model: nn.Module, plan: Plan) -> nn.Module:
    """A graph gives whole results, so it cannot end between a block's split layers."""
    for block in plan.blocks:
        holder = model.get_submodule(block.path)
        if block.refusal is None and module in holder.modules():
            return holder
    return module


def _with_its_unit(module: nn.Module, model: nn.Module) -> nn.Module:
    """The compiler comes in where weights are gathered, which an outer module may do."""
    callers = (caller for caller, members in choose_units(model).items() if module in members)
    return next(callers, module)


def _is_partly_recomputed(module: nn.Module, recomputed: list[nn.Module]) -> bool:
    return bool(set(recomputed) & set(module.modules()) - {module})


def _left_eager(
    modules: list[nn.Module], model: nn.Module, plan: Plan, recomputed: list[nn.Module]
) -> set[nn.Module]:
    unsafe = {
        model.get_submodule(block.path): block.path
        for block in plan.blocks
        if block.refusal is None and (block.draws or not block.checked)
    }
    reasons = {
        module: f"{unsafe[inner]} has dropout on split activations, whose masks compiled code "
        "would repeat on each rank, or its plan could not be checked at start-up"
        for module in modules
        for inner in module.modules()
        if inner in unsafe
    }
    for module in modules:
        if _is_partly_recomputed(module, recomputed):
            reasons[module] = "activation_checkpointing names a part of a block. Name whole blocks"
    if reasons:
        warn_on_first_rank(
            f"Compiling leaves {len(reasons)} of {len(modules)} blocks eager: "
            f"{next(iter(reasons.values()))}.",
            SlowPathWarning,
        )
    return set(reasons)
