"""From a model and the user's entries to a plan in which every block is checked or stays whole."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import nn

from lightning_sharded.comm.agreement import first_rank_where, value_of_rank
from lightning_sharded.comm.mesh import Axis, Mesh
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.parallel.tensor.checking.check import (
    READS_POINTERS,
    CheckFailed,
    UnusableInput,
    check_block,
)
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup, check_conditions
from lightning_sharded.parallel.tensor.checking.experts import expert_calls, with_few_experts
from lightning_sharded.parallel.tensor.checking.features import features_of
from lightning_sharded.parallel.tensor.checking.probe import probe_calls
from lightning_sharded.parallel.tensor.checking.side_effects import undoing_side_effects
from lightning_sharded.parallel.tensor.library import is_library_code
from lightning_sharded.parallel.tensor.plan import (
    Adaptation,
    Block,
    Entry,
    Plan,
    PlanError,
    Source,
    Style,
    join,
)
from lightning_sharded.parallel.tensor.planning.adaptations import guess_adaptations
from lightning_sharded.parallel.tensor.planning.blocks import group_into_blocks, kind_of, obstacle
from lightning_sharded.parallel.tensor.planning.sources import all_entries, user_entries
from lightning_sharded.parallel.tensor.shared import is_marked
from lightning_sharded.parallel.tensor.slots import Slot, cut_slots, parameter_at
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.shards import shares_memory_with

Checker = Callable[[Block], list[Block]]
"""Gives `find_adaptation` of the block on some ranks, among them the first that refuses it."""


def resolve_plan(model: nn.Module, user_plan: Mapping[str, Style], mesh: Mesh) -> Plan:
    """Return a checked plan, and leave the model as it is. A collective.

    Raises a PlanError on all ranks if an entry of `user_plan` cannot be honoured.
    """
    verdicts_on = checker_among(model, mesh.tensor_parallel, mesh)
    return resolve_with(model, user_plan, mesh.layout.tp, mesh.device, verdicts_on)


def checker_among(model: nn.Module, ranks: Axis, mesh: Mesh) -> Checker:
    """Return a checker that splits a block among `ranks`. All ranks must call that."""

    def verdicts_on(block: Block) -> list[Block]:
        verdict = find_adaptation(model, block, CheckGroup(ranks, mesh.device))
        refuser = first_rank_where(verdict.refusal is not None, mesh.world.control)
        return [value_of_rank(verdict, refuser or 0, mesh.world.control)]

    return verdicts_on


def resolve_with(
    model: nn.Module,
    user_plan: Mapping[str, Style],
    tp: int,
    device: torch.device,
    verdicts_on: Checker,
) -> Plan:
    """As `resolve_plan`, with any checker."""
    given = user_entries(model, user_plan)  # Also at tp=1, so that a typing error shows early.
    if tp == 1:
        return Plan(tp, note="Nothing is split at tensor_parallel_size=1.")
    blocks, reasons = find_blocks(model, given, device)
    blocks = [
        block
        if block.refusal
        else block.refused(obstacle(model.get_submodule(block.path), block, tp))
        for block in blocks
    ]
    blocks = refuse_unequal_ties(model, blocks)
    _raise_for_user(blocks, tp)
    blocks = refuse_unequal_ties(model, check_each_kind(model, blocks, device, verdicts_on))
    _raise_for_user(blocks, tp)

    planned = {
        inner
        for block in blocks
        for layer in block.styles
        for inner in model.get_submodule(block.full_path(layer)).modules()
    } | {model.get_submodule(block.path) for block in blocks}
    whole = {
        path: "tp_plan says so" if path in given else reasons.get(path, "no plan names it")
        for path, module in model.named_modules()
        if module not in planned and any(p.ndim > 1 for p in module.parameters(recurse=False))
    }
    return Plan(tp, tuple(blocks), whole)


def find_blocks(
    model: nn.Module, given: Mapping[str, Entry], device: torch.device
) -> tuple[list[Block], dict[str, str]]:
    """Return the blocks of all sources, not yet checked, and why other layers are in none."""
    with check_conditions(device), undoing_side_effects(model):
        entries, reasons = all_entries(model, given)
        return group_into_blocks(model, entries), reasons


def check_each_kind(
    model: nn.Module, blocks: list[Block], device: torch.device, verdicts_on: Checker
) -> list[Block]:
    """Check one block of each kind, and return the blocks with the verdict for their kind."""
    checked: dict[int, Block] = {}
    for alike in _by_kind(model, blocks):
        with check_conditions(device), undoing_side_effects(model):
            verdicts = verdicts_on(alike[0])
        verdict = next((v for v in verdicts if v.refusal is not None), verdicts[0])
        checked |= {id(block): replace(verdict, path=block.path) for block in alike}
    return [checked.get(id(block), block) for block in blocks]


def refusal_error(block: Block, reason: str, tp: int) -> PlanError:
    """Return the error for a block of the user's plan that cannot be split."""
    return PlanError(
        f"tensor_parallel_size={tp} cannot split {block.path or 'the model'}: {reason}. Correct "
        f'the size or the plan, or set "{block.path or "*"}": "replicate" in tp_plan.'
    )


def _raise_for_user(blocks: list[Block], tp: int) -> None:
    for block in blocks:
        if block.source is Source.USER and block.refusal is not None:
            raise refusal_error(block, block.refusal, tp)


def refuse_unequal_ties(model: nn.Module, blocks: list[Block]) -> list[Block]:
    """Return the blocks, with a refusal for each whose matrix another layer splits otherwise."""
    holders: dict[nn.Parameter, dict[Slot, str]] = {}
    for path, module in model.named_modules():
        for name, parameter in parameter_slots(module).items():
            if parameter is not None:
                holders.setdefault(parameter, {})[module, name] = join(path, name)
    while True:  # A block that stays whole may in turn rule out one that is tied to it.
        by_block = [
            {} if block.refusal else cut_slots(model.get_submodule(block.path), block)
            for block in blocks
        ]
        cuts = {slot: cut for slots in by_block for slot, cut in slots.items()}
        reasons = [_why_tied(slots, cuts, holders) for slots in by_block]
        if not any(reasons):
            return blocks
        blocks = list(map(Block.refused, blocks, reasons))


def _why_tied(
    slots: Mapping[Slot, Cut],
    cuts: Mapping[Slot, Cut],
    holders: Mapping[nn.Parameter, Mapping[Slot, str]],
) -> str | None:
    for slot, cut in slots.items():
        parameter = parameter_at(slot)
        # A holder that does not split a bias gathers it, which costs little.
        unsplit = cut if parameter.ndim == 1 else None
        others = [n for s, n in holders[parameter].items() if cuts.get(s, unsplit) != cut]
        if others:
            return f"it shares {others[0]}, which is not split the same way"
        if is_marked(parameter):
            return f"{holders[parameter][slot]} is marked as shared"
        if alias := shares_memory_with(parameter):
            return f"{holders[parameter][slot]} has the same memory as {alias}"
    return None


def _by_kind(model: nn.Module, blocks: list[Block]) -> list[list[Block]]:
    kinds: dict[object, list[Block]] = {}
    for block in blocks:
        if block.refusal is None:
            kinds.setdefault(kind_of(model.get_submodule(block.path), block), []).append(block)
    return list(kinds.values())


def find_adaptation(model: nn.Module, block: Block, check_group: CheckGroup) -> Block:
    """Return the block with the first adaptation that passes the check, or with a refusal.

    All ranks of the check group must call it.
    """
    module = model.get_submodule(block.path)
    guesses = [
        replace(block, adaptation=f)
        for f in guess_adaptations(module, block, check_group.ranks.size)
    ]
    calls = probe_calls(model, block.path)
    if has_experts := Style.EXPERTS in block.styles.values():
        module = with_few_experts(module, check_group.ranks.size)
        calls = expert_calls(module)
    for call in calls:
        reasons: dict[bool, str] = {}  # the first with a guard, and the first without
        for guess in guesses:
            try:
                found = check_block(module, guess, call, check_group)
            except CheckFailed as failure:
                # The user's own blocks run under the guard, which cannot gather for C++ code.
                if str(failure) == READS_POINTERS and not is_library_code(module):
                    return replace(block, refusal=READS_POINTERS)
                reasons.setdefault(guess.adaptation.is_guarded, str(failure))
            except UnusableInput:
                break
            else:
                if True in reasons and not (found.adaptation.is_guarded or is_library_code(module)):
                    found = _with_guard(found, gathers=reasons[True])
                return replace(found, checked=True, checked_with=features_of(module, found, call))
        else:
            return replace(block, refusal=reasons[False])
    if has_experts:
        return replace(block, refusal="it does not run on tokens, expert indices and weights")
    if block.source is not Source.USER and (not block.path or block.source is Source.KIND):
        return replace(block, refusal="no input was found to check it with")
    return guesses[0]


def _with_guard(block: Block, gathers: str) -> Block:
    """Its layers can be split, but a call that the check did not make may need the guard."""
    adaptation = Adaptation(
        {}, block.adaptation.sections, shared_kv=block.adaptation.shared_kv, is_guarded=True
    )
    return replace(block, adaptation=adaptation, summed=(), returns_heads=False, gathers=gathers)
