"""A DeepSpeed config also holds settings that are the Trainer's. They must say the same."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.sharding.backends.zero3.config import DeepSpeedConfig


def require_trainer_agrees(
    config: DeepSpeedConfig, trainer: Trainer, layout: Layout, fitting: bool
) -> None:
    """Raise a ValueError if the config conflicts with the Trainer's settings."""
    require_precision_and_layout_agree(config, "Trainer", str(trainer.precision), layout)
    if not fitting:
        return
    agree = config.require_agreement
    windows, limit = trainer.accumulate_grad_batches, trainer.gradient_clip_val
    agree("gradient_accumulation_steps", windows, f"Trainer(accumulate_grad_batches={windows})")
    if limit and trainer.gradient_clip_algorithm == "value":
        agree("gradient_clipping", 0, 'Trainer(gradient_clip_algorithm="value")')
    agree("gradient_clipping", limit or 0, f"Trainer(gradient_clip_val={limit})")
    report_keys_without_effect(config)


def require_precision_and_layout_agree(
    config: DeepSpeedConfig, front_end: str, precision: str, layout: Layout
) -> None:
    """Raise a ValueError if the config conflicts with either. `front_end` names the class."""
    agree, setting = config.require_agreement, f'{front_end}(precision="{precision}")'
    for key, prefix in (("fp16", "16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        agree(f"{key}.enabled", precision.startswith(prefix), setting)
    if config.shared.get("tensor_parallel.autotp_size"):  # 0 turns DeepSpeed's own off
        agree("tensor_parallel.autotp_size", layout.tp, f"tensor_parallel_size={layout.tp}")


def report_keys_without_effect(config: DeepSpeedConfig) -> None:
    """List them on the first rank, if there are any."""
    if config.without_effect:
        rank_zero_info(
            "sharded2d: these keys of deepspeed_config have no effect here: "
            f"{', '.join(config.without_effect)}."
        )


def require_loader_agrees(
    config: DeepSpeedConfig, loaders: list[object], layout: Layout, windows: int
) -> None:
    """Raise a ValueError if the config conflicts with the training loader's batch size."""
    if len(loaders) == 1 and (size := batch_size_of(loaders[0])):
        config.require_batch_size(size, layout.size(Role.DISTINCT_BATCHES), windows)
