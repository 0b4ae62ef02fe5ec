"""From a model and the user's entries to a plan in which every block is proved or stays whole."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from lightning_sharded.mesh import Mesh
from lightning_sharded.ranks import gather_objects
from lightning_sharded.tensor_parallel.blocks import (
    group_into_blocks,
    kind_of,
    obstacle,
    sizes_to_divide,
)
from lightning_sharded.tensor_parallel.check import (
    Disproved,
    UnusableInput,
    check_block,
    laboratory,
)
from lightning_sharded.tensor_parallel.layers import split_dims, split_parameters_of
from lightning_sharded.tensor_parallel.plan import Block, Plan, PlanError, Source, Style, join
from lightning_sharded.tensor_parallel.probe import probe_calls
from lightning_sharded.tensor_parallel.shared import is_marked
from lightning_sharded.tensor_parallel.sources import automatic_entries, user_entries
from lightning_sharded.upstream import parameter_slots


def resolve_plan(model: nn.Module, user_plan: Mapping[str, Style], mesh: Mesh) -> Plan:
    """A collective, which leaves the model as it is."""
    tp = mesh.layout.tp
    given = user_entries(model, user_plan)  # Also at tp=1, so that a typing error shows early.
    if tp == 1:
        return Plan(tp, note="Nothing is split at tensor_parallel_size=1.")
    blocks = group_into_blocks(model, automatic_entries(model) | given)
    for block in blocks:
        block.refusal = block.refusal or obstacle(model.get_submodule(block.path), block, tp)
    _settle_ties(model, blocks)
    _raise_for_user(blocks, tp)
    _prove_each_kind(model, blocks, mesh)
    _settle_ties(model, blocks)
    _raise_for_user(blocks, tp)

    planned = {block.full_path(layer) for block in blocks for layer in ("", *block.styles)}
    whole = {
        path: "tp_plan says so" if path in given else "no plan names it"
        for path, module in model.named_modules()
        if path not in planned and any(p.ndim > 1 for p in module.parameters(recurse=False))
    }
    return Plan(tp, blocks, whole)


def refusal_error(block: Block, reason: str, tp: int) -> PlanError:
    return PlanError(
        f"tensor_parallel_size={tp} cannot split {block.path or 'the model'}: {reason}. Correct "
        f'the size or the plan, or set "{block.path or "*"}": "replicate" in tp_plan.'
    )


def _raise_for_user(blocks: list[Block], tp: int) -> None:
    for block in blocks:
        if block.source is Source.USER and block.refusal is not None:
            raise refusal_error(block, block.refusal, tp)


def _settle_ties(model: nn.Module, blocks: list[Block]) -> None:
    """A parameter is split only if all the layers that hold it split it the same way."""
    holders: dict[nn.Parameter, list[str]] = {}
    for path, module in model.named_modules():
        for name, parameter in parameter_slots(module).items():
            if parameter is not None:
                holders.setdefault(parameter, []).append(join(path, name))
    while True:
        active = [block for block in blocks if block.refusal is None]
        dims = {
            join(block.full_path(layer), name): dim
            for block in active
            for layer, style in block.styles.items()
            for name, dim in split_dims(style).items()
        }
        for block in active:
            for parameter, dim in split_parameters_of(
                model.get_submodule(block.path), block
            ).items():
                if others := [name for name in holders[parameter] if dims.get(name) != dim]:
                    block.refusal = f"it shares {others[0]}, which is not split the same way"
                elif is_marked(parameter):
                    block.refusal = f"{holders[parameter][0]} is marked as shared"
        if all(block.refusal is None for block in active):
            return


def _prove_each_kind(model: nn.Module, blocks: list[Block], mesh: Mesh) -> None:
    kinds: dict[object, list[Block]] = {}
    for block in blocks:
        if block.refusal is None:
            kinds.setdefault(kind_of(model.get_submodule(block.path), block), []).append(block)
    for alike in kinds.values():
        with laboratory(mesh.device):
            own_verdict = _prove(model, alike[0], mesh)
        verdicts = gather_objects(own_verdict, mesh.world.control)
        verdict = next((v for v in verdicts if v.refusal is not None), verdicts[0])
        for block in alike:
            block.divided, block.summed = verdict.divided, verdict.summed
            block.proved_with = verdict.proved_with
            block.proved, block.refusal = verdict.proved, verdict.refusal


def _prove(model: nn.Module, block: Block, mesh: Mesh) -> Block:
    module = model.get_submodule(block.path)
    guesses = [replace(block, divided=sizes) for sizes in sizes_to_divide(module, block)]
    for call in probe_calls(model, block.path):
        reasons = []
        for guess in guesses:
            try:
                summed = check_block(module, guess, call, mesh)
                return replace(guess, summed=summed, proved=True, proved_with=call.features())
            except Disproved as disproof:
                reasons.append(str(disproof))
            except UnusableInput:
                break
        else:
            return replace(block, refusal=reasons[0])
    if not block.path and block.source is not Source.USER:
        return replace(block, refusal="no input was found to check it with")
    return guesses[0]
