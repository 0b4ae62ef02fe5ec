"""What start-up tells the user."""

import textwrap

from torch import nn

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.parallel.padding.tokens import mask_in
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.tensors.shards import cut_of, has_own_format, shares_memory_with

LITTLE_TO_SPLIT = 0.25
MUCH_PADDING = 0.2


def describe_model(sharded: ShardedModel, model: nn.Module) -> str:
    """Return the layout, the share that each rank holds, and the plan. A collective."""
    held, total = sharded.manager.held_elements(model)
    shares = [own / max(total, 1) for own in gather_objects(held, sharded.mesh.world.control)]
    least, most = f"{min(shares):.1%}", f"{max(shares):.1%}"
    share = least if least == most else f"{least} to {most}"
    return (
        f"sharded2d: layout {sharded.mesh.layout} (data x tensor parallel) on "
        f"{sharded.settings.engine}. Each rank holds {share} of {total:,} parameters.\n"
        + textwrap.indent(str(sharded.plan), "  ")
    )


def warn_of_whole_weights(sharded: ShardedModel, model: nn.Module) -> None:
    """Warn if parameters could not be sharded, or if tensor parallelism splits little."""
    layout, named = sharded.mesh.layout, dict(model.named_parameters())
    kept = [name for name, parameter in named.items() if has_own_format(parameter)]
    if kept and layout.world_size > 1:
        warn_on_first_rank(
            f"{len(kept)} parameters stay whole on every rank, since their classes have their own "
            f"storage: {kept[0]} is a {type(named[kept[0]]).__name__}. Plain ones would be "
            "sharded.",
            SlowPathWarning,
        )
    aliased = [name for name, parameter in named.items() if shares_memory_with(parameter)]
    if aliased and layout.world_size > 1:
        warn_on_first_rank(
            f"{len(aliased)} parameters stay whole on every rank, since they share memory, as "
            f"{aliased[0]} does with {shares_memory_with(named[aliased[0]])}. To shard them, tie "
            "layers by one Parameter, as in `head.weight = embedding.weight`, or clone() a copy.",
            SlowPathWarning,
        )
    if layout.tp == 1 or sharded.plan.note is not None:
        return
    total = sum(parameter.numel() for parameter in named.values())
    split = sum(parameter.numel() for parameter in named.values() if cut_of(parameter))
    if split < LITTLE_TO_SPLIT * total:
        warn_on_first_rank(
            f"Tensor parallelism splits only {split / total:.0%} of this model, so its "
            f"{layout.tp} ranks mostly repeat each other's work. Set tensor_parallel_size=1, or "
            "name more layers in tp_plan."
        )


def describe_global_batch(
    loaders: list[object], layout: Layout, accumulate: int, is_fixed: bool
) -> str:
    """Return a sentence on the samples of an optimizer step, which `global_batch_size` may fix."""
    sizes, ranks = [batch_size_of(loader) for loader in loaders], layout.size(Role.DISTINCT_BATCHES)
    factors = f"{ranks} data-parallel ranks x {accumulate} accumulated"
    if sizes and all(sizes):
        size = sum(size or 0 for size in sizes)
        batch = f"{size * ranks * accumulate} samples ({size} a rank x {factors})"
    else:
        batch = f"{ranks * accumulate} of the loader's batches ({factors})"
    return f"sharded2d: global batch of {batch}{', as global_batch_size asks' if is_fixed else ''}."


def advise_on_padding(batch: object, settings: Settings) -> str | None:
    """Return how much `skip_padding` would save on this batch, if that is much."""
    mask = mask_in(batch)
    if mask is None or settings.skip_padding:
        return None
    share = 1 - mask.count_nonzero().item() / mask.numel()
    if share <= MUCH_PADDING:
        return None
    return (
        f"sharded2d: {share:.0%} of the first batch is padding. With skip_padding=True, the blocks "
        "would do about that much less work."
    )


def describe_loading(path: object, class_name: str) -> str:
    """Return how to load a checkpoint that is a folder, which `torch.load` cannot open."""
    return (
        f"sharded2d: {path} is a folder. Pass it as ckpt_path, or to lightning_sharded."
        f"load_from_checkpoint({class_name}, path), in place of {class_name}.load_from_checkpoint. "
        "For a plain file, use `lightning-sharded export`."
    )
