"""What start-up prints."""

import textwrap

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.layout import Layout
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.integrations.trainer.sharded_model import ShardedModel
from lightning_sharded.tensors.shards import cut_of, has_own_format

LITTLE_TO_SPLIT = 0.25


def report_model(sharded: ShardedModel) -> None:
    """A collective."""
    layout, engine = sharded.mesh.layout, sharded.engine
    held, total = engine.held_elements()
    shares = [own / max(total, 1) for own in gather_objects(held, sharded.mesh.world.control)]
    least, most = f"{min(shares):.1%}", f"{max(shares):.1%}"
    rank_zero_info(
        f"sharded2d: layout {layout} (data x tensor parallel) on {sharded.settings.engine}. "
        f"Each rank holds {least if least == most else f'{least} to {most}'} of {total:,} "
        "parameters.\n" + textwrap.indent(str(sharded.plan), "  ")
    )
    kept = [(n, p) for n, p in engine.model.named_parameters() if has_own_format(p)]
    if kept and layout.world_size > 1:
        rank_zero_warn(
            f"{len(kept)} parameters stay whole on every rank, since their classes have their own "
            f"storage: {kept[0][0]} is a {type(kept[0][1]).__name__}. Plain ones would be sharded."
        )
    if layout.tp == 1 or sharded.plan.note is not None:
        return
    split = sum(parameter.numel() for parameter in engine.model.parameters() if cut_of(parameter))
    if split < LITTLE_TO_SPLIT * total:
        rank_zero_warn(
            f"Tensor parallelism splits only {split / total:.0%} of this model, so its "
            f"{layout.tp} ranks mostly repeat each other's work. Set tensor_parallel_size=1, or "
            "name more layers in tp_plan."
        )


def report_global_batch(loaders: list[object], layout: Layout, accumulate: int) -> None:
    sizes = [batch_size_of(loader) for loader in loaders]
    factors = f"{layout.dp} data-parallel ranks x {accumulate} accumulated"
    if sizes and all(sizes):
        size = sum(size or 0 for size in sizes)
        batch = f"{size * layout.dp * accumulate} samples ({size} a rank x {factors})"
    else:
        batch = f"{layout.dp * accumulate} of the loader's batches ({factors})"
    rank_zero_info(f"sharded2d: global batch of {batch}.")
