"""Which blocks `compile=True` compiles."""

from torch import nn

from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.recompute import require_blocks


def blocks_to_compile(model: nn.Module, plan: Plan, recomputed: list[nn.Module]) -> set[nn.Module]:
    """Return the blocks that can be compiled, and warn of those that must stay eager.

    Raises a ValueError if the model has no blocks, or if a part of one is `recomputed`.
    """
    blocks = require_blocks(model, "compile", "Leave the option out")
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
        warn_on_first_rank(
            f"compile=True leaves {len(eager)} of {len(blocks)} blocks eager: "
            f"{next(iter(eager.values()))} has dropout on split activations, whose masks compiled "
            "code would repeat on each rank, or its plan could not be checked at start-up."
        )
    return set(blocks) - eager.keys()
