"""What an existing DeepSpeed config means here."""

import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_sharded.sharding.backends.zero3.upstream import zero_keys

ZERO = "zero_optimization"
CHANGES_RESULT = "it changes the result"
REFUSED = {
    "zero_quantized_weights": CHANGES_RESULT,
    "zero_quantized_nontrainable_weights": CHANGES_RESULT,
    "zero_quantized_gradients": CHANGES_RESULT,
    "zenflow": CHANGES_RESULT,
    "zero_hpz_partition_size": "the strategy's replicate_size keeps gathers inside a node",
}
MADE_BY_THE_MODULE = ("optimizer", "scheduler")
# Each of these must agree with the run's own setting. Fabric has none for clipping, and takes it.
SHARED = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("gradient_clipping", "fp16.enabled", "bf16.enabled", "bfloat16.enabled"),
    "tensor_parallel.autotp_size",
)


@dataclass
class DeepSpeedConfig:
    """Without a config, it asks for nothing."""

    offload: tuple[str, bool] | None = None  # the key that says so, and what it says
    prefetch: bool = True
    largest_unsharded: int = 0
    shared: dict[str, Any] = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)

    def require_agreement(self, key: str, value: object, setting: str) -> None:
        """Raise a ValueError if the config gives the key another value than `setting` implies."""
        if self.shared.get(key, value) != value:
            raise ValueError(
                f'deepspeed_config has "{key}": {json.dumps(self.shared[key])}, which conflicts '
                f'with {setting}. Make them agree, or remove the key or set it to "auto".'
            )

    def require_batch_size(self, size: int, ranks: int, windows: int = 1) -> None:
        """Raise a ValueError if the config conflicts with this batch size on so many ranks."""
        setting = f"the loader's batch_size={size}"
        self.require_agreement("train_micro_batch_size_per_gpu", size, setting)
        setting += f" x {ranks} data-parallel ranks"
        if windows > 1:
            setting += f" x accumulate_grad_batches={windows}"
        self.require_agreement("train_batch_size", size * ranks * windows, setting)


def parse_config(given: Mapping[str, Any] | str | os.PathLike[str]) -> DeepSpeedConfig:
    """Return what a DeepSpeed config or its file asks for, or raise a ValueError."""
    content = given if isinstance(given, Mapping) else _read(Path(given).expanduser())
    zero = content.get(ZERO) if isinstance(content, Mapping) else None
    if not isinstance(zero, Mapping):
        raise ValueError(
            f'deepspeed_config has no "{ZERO}" object. Give a whole DeepSpeed config, such as '
            f'{{"{ZERO}": {{"stage": 3}}}}.'
        )
    config = DeepSpeedConfig()
    for key, value in zero.items():
        _require_known(key)
        if not _is_auto(value):
            _take_zero_key(config, key, value)
    for key, value in content.items():
        if key in MADE_BY_THE_MODULE:
            raise ValueError(
                f'deepspeed_config has "{key}", which conflicts with the module\'s '
                f"configure_optimizers. Make the {key} there, and remove the key."
            )
        inner = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {}
        shared = {k: v for k, v in {key: value, **inner}.items() if k in SHARED}
        config.shared |= {k: _plain(v) for k, v in shared.items() if not _is_auto(v)}
        if not shared and key != ZERO:
            config.without_effect.append(key)
    limit = config.shared.get("gradient_clipping", 0)
    if not isinstance(limit, int | float) or not limit >= 0:
        raise ValueError(
            f'deepspeed_config has "gradient_clipping": {json.dumps(limit)}, which is no limit for '
            "a norm. Use a number with no quotes, or 0 to clip nothing."
        )
    return config


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"deepspeed_config cannot be read: {error}.") from None
    except ValueError as error:
        raise ValueError(f"deepspeed_config {path} is not JSON: {error}.") from None


def _plain(value: Any) -> Any:
    """DeepSpeed's own examples write some switches as strings."""
    words = {"true": True, "false": False}
    return words.get(value.strip().lower(), value) if isinstance(value, str) else value


def _is_auto(value: object) -> bool:
    return value is None or str(value).strip().lower() == "auto"


def _require_known(key: str) -> None:
    if key not in zero_keys():
        nearest = difflib.get_close_matches(str(key).lower(), sorted(zero_keys()), n=1)
        hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
        raise ValueError(f'deepspeed_config has the unknown key "{ZERO}.{key}".{hint}')


def _take_zero_key(config: DeepSpeedConfig, key: str, value: Any) -> None:
    name, value = key.removeprefix("stage3_"), _plain(value)
    found = f'deepspeed_config has "{ZERO}.{key}": {json.dumps(value)}'
    if name == "stage":
        if value not in (3, "3"):
            raise ValueError(f'{found}, and engine="zero3" is stage 3. Set it to 3.')
    elif name in REFUSED:
        if value and not (name == "zero_hpz_partition_size" and value == 1):
            raise ValueError(f"{found}. Remove it: {REFUSED[name]}.")
    elif name in ("offload_param", "offload_optimizer", "cpu_offload", "cpu_offload_param"):
        asked = _offloads(value, found)
        if asked or (asked is False and config.offload is None):
            config.offload = f"{ZERO}.{key}", asked
    elif name == "prefetch_bucket_size":
        config.prefetch = _count(value, found) > 0
    elif name == "param_persistence_threshold":
        config.largest_unsharded = _count(value, found)
    else:
        config.without_effect.append(key)


def _offloads(value: Any, found: str) -> bool | None:
    if isinstance(value, bool):
        return value
    device = value.get("device", "none") if isinstance(value, Mapping) else "?"
    if _is_auto(device):
        return None
    if (device := str(device).strip().lower()) not in ("cpu", "none"):
        raise ValueError(f'{found}. The devices to offload to are "cpu" and "none".')
    return device == "cpu"


def _count(value: Any, found: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise ValueError(f"{found}, which is not a number of elements.")
    return int(value)
