"""The strategy's own arguments, checked."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch

from lightning_sharded.batch.loss_weights import Count, checked_count
from lightning_sharded.checkpoint.tree import with_builtin_containers
from lightning_sharded.comm.layout import Layout, Size, check_size, resolve_layout
from lightning_sharded.parallel.tensor.plan import Style
from lightning_sharded.parallel.tensor.planning.sources import parse_user_plan
from lightning_sharded.runtime.options.quantities import parse_bytes, parse_timeout, spelled
from lightning_sharded.sharding.backends.choice import ENGINES
from lightning_sharded.sharding.backends.zero3.config import DeepSpeedConfig, parse_config
from lightning_sharded.sharding.options import EngineOptions

Recomputed = bool | Literal["auto"] | tuple[str, ...]
SWITCHES = (
    *("sequence_parallel", "compile", "cpu_offload", "split_logits", "skip_padding"),
    "activation_offload",
)
# These change the model for good. A later Trainer may leave them out, but not add or change them.
LASTING = ("tp_plan", "activation_checkpointing", *SWITCHES)


@dataclass(frozen=True)
class Settings:
    """The strategy's arguments, as `Sharded2DStrategy` documents them. Make it with `checked`."""

    dp: Size = "auto"
    tp: Size = "auto"
    cp: int = 1
    replicate_size: int = 1
    engine: str = "fsdp2"
    tp_plan: dict[str, Style] = field(default_factory=dict)
    sequence_parallel: bool = False
    activation_checkpointing: Recomputed = False
    memory_limit: int | None = None
    compile: bool = False
    cpu_offload: bool = False
    activation_offload: bool = False
    split_logits: bool = False
    skip_padding: bool = False
    resident_bytes: int | Literal["auto"] = "auto"
    deepspeed_config: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    timeout: timedelta | None = None
    loss_weight: Count | Literal[False] | None = None
    seed_per_rank: bool = True
    local_batchnorm: bool = False
    global_batch_size: int | None = None

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """Return the settings with these fields given, or raise an error that names the bad one."""
        given = vars(cls()) | {"deepspeed_config": None} | with_builtin_containers(given)
        for name in ("dp", "tp", "cp", "replicate_size", "resident_bytes", "tp_plan"):
            given[name] = spelled(given[name])
        check_size("data_parallel_size", given["dp"])
        check_size("tensor_parallel_size", given["tp"])
        sizes = {"context_parallel_size": given["cp"], "replicate_size": given["replicate_size"]}
        if given["global_batch_size"] is not None:
            given["global_batch_size"] = spelled(given["global_batch_size"])
            sizes["global_batch_size"] = given["global_batch_size"]
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise ValueError(f"{name}={size!r} is not a size. Use a whole number from 1 up.")
        if given["resident_bytes"] != "auto":
            given["resident_bytes"] = parse_bytes("resident_bytes", given["resident_bytes"])
        given["timeout"] = parse_timeout(given["timeout"])
        given["loss_weight"] = checked_count(given["loss_weight"])
        for name in (*SWITCHES, "seed_per_rank", "local_batchnorm"):
            if not isinstance(given[name], bool):
                raise TypeError(f"{name}={given[name]!r} is not a switch. Use True or False.")
        if given["sequence_parallel"] and given["cp"] > 1:
            raise ValueError(
                f"sequence_parallel=True and context_parallel_size={given['cp']} both split the "
                "tokens between blocks, and cannot work together. Leave sequence_parallel out."
            )
        if given["compile"] and (obstacle := obstacle_to_compiling()):
            raise ValueError(obstacle)
        given["activation_checkpointing"] = _checked_patterns(given["activation_checkpointing"])
        given["memory_limit"] = _checked_limit(given)
        given["engine"] = _checked_engine(given["engine"])
        given["tp_plan"] = parse_user_plan(given["tp_plan"])
        _take_deepspeed_config(given)
        return cls(**given)

    def layout(self, world_size: int, node_size: int) -> Layout:
        """Return the layout for so many ranks, or raise a ValueError if the sizes do not fit."""
        return resolve_layout(self.dp, self.tp, self.replicate_size, world_size, node_size, self.cp)

    def engine_options(self, autocast_dtype: torch.dtype | None) -> EngineOptions:
        """Return the part of the settings that an engine needs."""
        config = self.deepspeed_config
        return EngineOptions(
            autocast_dtype,
            self.resident_bytes,
            self.cpu_offload,
            config.prefetch,
            config.largest_unsharded,
        )

    def require_own_parallelism_allowed(self) -> None:
        """Raise a ValueError if a setting cannot apply to a model that parallelizes itself."""
        given = [name for name in LASTING if getattr(self, name)]
        if self.cp > 1:
            given.append("context_parallel_size")
        if given or self.replicate_size > 1:
            raise ValueError(
                "The module parallelizes itself in configure_model. Leave "
                f"{given[0] if given else 'replicate_size'} out."
            )

    def require_as_sharded(
        self, earlier: "Settings", layout: Layout, earlier_layout: Layout
    ) -> None:
        """Raise a ValueError if these settings would shard the model in another way than before."""
        pairs = [("the layout", layout, earlier_layout), ("engine", self.engine, earlier.engine)]
        for name in LASTING:
            pairs.append(
                (name, getattr(self, name) or getattr(earlier, name), getattr(earlier, name))
            )
        for name, now, then in pairs:
            if now != then:
                raise ValueError(
                    f"This model is already sharded, with {name} {then} and not {now}. Build the "
                    "model again and pass a checkpoint as ckpt_path."
                )


def obstacle_to_compiling() -> str | None:
    """Return why no block of a sharded model can be compiled, with the fix, or None."""
    if torch.__version__ < "2.12":  # compares as a version
        return (
            f"Compiling cannot work on torch {torch.__version__}: its compiler gives a zero "
            "gradient to an autograd.Function that writes its result in place. Install torch 2.12 "
            "or later, or do not compile."
        )
    return None


def _checked_patterns(setting: Any) -> Recomputed:
    if isinstance(setting, bool):
        return setting
    if spelled(setting) == "auto":
        return "auto"
    patterns = [setting] if isinstance(setting, str) else setting
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(
            f"activation_checkpointing={setting!r} names no modules. Use True, False, "
            '"auto", or patterns such as ["net.layers.*.mlp"].'
        )
    return tuple(pattern.strip() for pattern in patterns)


def _checked_limit(given: dict[str, Any]) -> int | None:
    if spelled(given["memory_limit"]) in (None, "auto"):
        return None
    limit = parse_bytes("memory_limit", given["memory_limit"])
    if given["activation_checkpointing"] != "auto":
        raise ValueError(
            'memory_limit needs activation_checkpointing="auto", which recomputes what does not '
            "fit. Set that, or leave the limit out."
        )
    return limit


def _checked_engine(engine: object) -> str:
    spelled = str(engine).strip().lower().replace("-", "")
    if spelled not in ENGINES:
        raise ValueError(f"engine={engine!r} is unknown. The engines are: {', '.join(ENGINES)}.")
    ENGINES[spelled].require_installed()
    return spelled


def _take_deepspeed_config(given: dict[str, Any]) -> None:
    if given["deepspeed_config"] is None:
        given["deepspeed_config"] = DeepSpeedConfig()
        return
    if given["engine"] != "zero3":
        raise ValueError(
            f'deepspeed_config is for engine="zero3", not "{given["engine"]}". Change the engine, '
            "or leave the config out."
        )
    config = given["deepspeed_config"] = parse_config(given["deepspeed_config"])
    if config.offload is not None:
        key, offloads = config.offload
        if given["cpu_offload"] and not offloads:
            raise ValueError(
                f'deepspeed_config turns "{key}" off, which conflicts with cpu_offload=True. '
                "Remove one of them."
            )
        given["cpu_offload"] = offloads
