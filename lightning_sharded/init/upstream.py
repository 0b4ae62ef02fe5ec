"""What we use of the inner workings of transformers and diffusers. Each name has a test.

Some models have other names and shapes on disk than in memory. Mixtral's experts are one tensor in
memory, and one for each expert in a file.
"""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

Convert = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Quantizer(Enum):
    """What `from_pretrained` does to the weights that it reads, beside casting and joining them."""

    NONE = auto()
    PACKS = auto()  # bitsandbytes quantizes them to 4 bits.
    PACKED = auto()  # The files hold such bytes.
    UNKNOWN = auto()  # Another library has its way, or this is no call of `from_pretrained`.


def quantizer_of_running_load() -> Quantizer:
    """Return that of the `from_pretrained` for which the caller is reading a weight."""
    frames = [
        frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__") == "transformers.core_model_loading"
    ]
    is_reading = frames and frames[0].f_code.co_name == "_materialize_copy"
    if not (is_reading and "hf_quantizer" in frames[-1].f_locals):
        return Quantizer.UNKNOWN
    if (quantizer := frames[-1].f_locals["hf_quantizer"]) is None:
        return Quantizer.NONE
    if type(quantizer).__name__ != "Bnb4BitHfQuantizer":
        return Quantizer.UNKNOWN
    return Quantizer.PACKED if quantizer.pre_quantized else Quantizer.PACKS


def mark_as_loaded(tensor: Tensor) -> None:
    """Keep `from_pretrained` from giving the tensor random values."""
    vars(tensor)["_is_hf_initialized"] = True


def _identity_of(conversion: Any) -> str:
    return repr((conversion.scope_prefix, conversion.source_patterns))


def used_conversions(model: Any) -> list[str] | None:
    """Name the conversions that `from_pretrained` applied, or return None if it did not load it."""
    used = getattr(model, "_weight_conversions", None)
    return None if used is None else [_identity_of(conversion) for conversion in used]


def use_conversions(model: Any, used: list[str] | None) -> None:
    """Make a new model save as the one for which `used_conversions` returned this."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    known = get_model_conversion_mapping(model, add_legacy=used is not None)
    if used is None:
        model._weight_conversions = [each for each in known if not isinstance(each, PrefixChange)]
    else:
        model._weight_conversions = [each for each in known if _identity_of(each) in used]


def as_saved(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights as `save_pretrained` writes them. One that is renamed stays one object."""
    from transformers.core_model_loading import revert_weight_conversion

    saved: dict[str, Tensor] = revert_weight_conversion(model, dict(weights))
    return saved


def groups_for_saving(model: Any, names: Iterable[str]) -> list[list[str]]:
    """Group the names that `as_saved` must get together. Call `use_conversions` first."""
    from transformers.core_model_loading import WeightConverter, apply_converters

    reverses = [each.reverse_transform() for each in reversed(model._weight_conversions)]
    converters = [each for each in reverses if isinstance(each, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(apply_converters(name, converters)[0], []).append(name)
    return list(groups.values())


def groups_for_loading(model: Any, keys: Iterable[str]) -> list[tuple[list[str], Convert]]:
    """Group a file's keys, each group with the function that gives it the model's names."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    known, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in known if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in known if isinstance(each, loading.WeightConverter)]
    groups: dict[str, dict[str, str | None]] = {}  # each key with the pattern that it matches
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name in state:
            groups.setdefault(name, {})[key] = pattern

    def converting(name: str, patterns: dict[str, str | None]) -> Convert:
        def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            key, pattern = next(iter(patterns.items()))
            if pattern is None:
                return {name: tensors[key]}
            converter = copy.deepcopy(next(c for c in converters if pattern in c.source_patterns))
            for key, pattern in patterns.items():
                converter.add_tensor(name, key, pattern, tensors[key])
            results = converter.convert(name, model=model, config=model.config)
            return {
                n: value[0] if isinstance(value, list) else value for n, value in results.items()
            }

        return convert

    return [(list(patterns), converting(name, patterns)) for name, patterns in groups.items()]


def names_left_out(model: Any) -> list[str]:
    """Return the names that `save_pretrained` leaves out, other than those of tied weights."""
    return sorted(model._keys_to_ignore_on_save or ())


def fp32_modules(model: Any, dtype: torch.dtype) -> list[str]:
    """Return patterns for the tensors that `from_pretrained(dtype=dtype)` loads in fp32."""
    return sorted(model._get_dtype_plan(dtype))


def diffusers_fp32_modules(model: Any) -> list[str]:
    """As `fp32_modules`, for a model of diffusers. It matches whole parts of a name."""
    kept = model._keep_in_fp32_modules or []
    parts = [kept] if isinstance(kept, str) else kept
    return [rf"(^|\.){re.escape(part)}(\.|$)" for part in parts]


def diffusers_source(model: Any) -> str:
    """Return what was passed to diffusers' `from_pretrained`, or "" if it was not called."""
    return str(model.config.get("_name_or_path") or "")


def matches_fp32_module(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of those patterns covers the tensor, as `from_pretrained` matches them."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def save_custom_code(model: Any, config: Any, folder: str) -> None:
    """Write the code of a `trust_remote_code` model, and name its classes in `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    for owner in (config, model):
        if owner._auto_class is not None:
            custom_object_save(owner, folder, config=config)
