"""What a checkpoint notes of its Hugging Face models, so that `export` needs no code of the user's.

docs/reference/checkpoint-format.md lists the fields.
"""

import contextlib
import copy
import re
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.init.hugging_face import (
    inherits_from,
    is_diffusers_model,
    is_pretrained_model,
)
from lightning_sharded.init.upstream import (
    diffusers_fp32_modules,
    diffusers_source,
    fp32_modules,
    names_left_out,
    save_custom_code,
    used_conversions,
)

NOTE = "hugging_face"
ADAPTER_CONFIG = "adapter_config.json"
SAMPLE_SIZE = 64
_PEFT_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)
_PREPROCESSORS = (
    *(
        "PreTrainedTokenizerBase",
        "ProcessorMixin",
        "ImageProcessingMixin",
        "FeatureExtractionMixin",
    ),
)
# A large tokenizer takes a second to write. Each is kept with what it was like at the time.
_written: weakref.WeakKeyDictionary[Any, tuple[str, dict[str, Tensor]]] = (
    weakref.WeakKeyDictionary()
)


def describe_hugging_face_models(root: nn.Module, others: Sequence[object] = ()) -> dict[str, Any]:
    """Return the notes for a checkpoint of `root`, or none. It reads no weights, and never raises.

    A tokenizer is looked for among the attributes of the modules, and then of the `others`.
    """
    if not (models := hugging_face_models(root)):
        return {}
    try:
        return {
            NOTE: {
                "models": {path: describe_model(model) for path, model in models.items()},
                "files": _preprocessor_files([*root.modules(), *others]),
            }
        }
    except Exception as error:  # A training run must not lose its checkpoint over this.
        return {NOTE: {"error": f"{type(error).__name__}: {error}"}}


def hugging_face_models(root: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost models of transformers, diffusers or PEFT in `root`, by their paths."""
    if not sys.modules.keys() & {"transformers", "diffusers"}:
        return {}
    return {canonical(path): model for path, model in _outermost_models(root, "")}


def source_of(model: Any) -> str:
    """Return the folder or the hub's name from which one of those models was loaded, or ""."""
    base = _base_of(model)
    if is_diffusers_model(base):
        return diffusers_source(base)
    return str(base.name_or_path) if is_pretrained_model(base) else ""


def weights_of_adapters(model: Any) -> list[Tensor]:
    """Return the parameters that the folders of the model's adapters have, even if frozen."""
    if not (adapters := getattr(model, "peft_config", None)):
        return []
    base = _base_of(model)
    weights = [p for name, p in model.named_parameters() if adapters.keys() & name.split(".")]
    if is_pretrained_model(base) and _adapter_needs_embeddings(base):
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        weights += [p for layer in layers if layer is not None for p in layer.parameters()]
    return weights


def base_name(name: str) -> str:
    """Return the name that a tensor had in the base model, before PEFT wrapped or copied it."""
    return _PEFT_WRAPPERS.sub("", name)


def is_saved_copy(name: str) -> bool:
    """Whether the tensor belongs to an adapter's own copy of a module."""
    return ".modules_to_save." in name


def is_adapted(module: nn.Module) -> bool:
    """Whether it is a layer that PEFT has put in the place of one of the base model."""
    return inherits_from(module, "peft", "BaseTunerLayer", "AuxiliaryTrainingWrapper")


def fixed_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return an adapted layer's tensors other than parameters. Many are in no `state_dict`."""
    found: dict[str, Any] = dict(layer.named_buffers())
    for name, value in vars(layer).items():
        if isinstance(value, dict) and not name.startswith("_"):  # by adapter
            found |= {f"{name}.{adapter}": each for adapter, each in value.items()}
    return {
        name: tensor
        for name, tensor in found.items()
        if type(tensor) is Tensor and not tensor.is_meta and not name.startswith("base_layer.")
    }


def sample_of(tensor: Tensor) -> dict[str, Any]:
    """Return its shape and some values, by which to recognize a tensor too large to note."""
    size = min(tensor.numel(), SAMPLE_SIZE)
    positions = torch.arange(size, device=tensor.device) * (tensor.numel() - 1) // max(size - 1, 1)
    return {"shape": list(tensor.shape), "values": tensor.take(positions).tolist()}


def _is_peft_model(module: Any) -> bool:
    if not inherits_from(module, "peft", "PeftModel"):
        return False
    # `merge_and_unload` leaves the wrapper around a model that has no adapters any more.
    is_tuner = inherits_from(module.base_model, "peft", "BaseTuner")
    return not is_tuner or any(map(is_adapted, module.modules()))


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if _is_peft_model(module) or is_pretrained_model(module) or is_diffusers_model(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{path}.{name}".lstrip("."))


def _base_of(model: Any) -> Any:
    return model.get_base_model() if _is_peft_model(model) else model


def describe_model(model: Any) -> dict[str, Any]:
    """Return the notes for one of the `hugging_face_models`."""
    base = _base_of(model)
    if not (is_pretrained_model(base) or is_diffusers_model(base)):
        raise TypeError(f"{type(base).__name__} has adapters, but is not a transformers model")
    own = _describe_diffusers(base) if is_diffusers_model(base) else _describe_transformers(base)
    has_adapters = getattr(model, "peft_config", None)
    return own | {
        "buffers": [base_name(canonical(name)) for name, _ in base.named_buffers()],
        "adapters": _describe_adapters(model, base) if has_adapters else None,
    }


def _describe_diffusers(base: Any) -> dict[str, Any]:
    ancestors = (k for k in type(base).__mro__ if k.__module__.startswith("diffusers."))
    adapters = set(getattr(base, "peft_config", ()))
    names = (canonical(name) for name, _ in base.named_parameters(remove_duplicate=False))
    return {
        "library": "diffusers",
        "parameters": [base_name(name) for name in names if adapters.isdisjoint(name.split("."))],
        "library_class": next((k.__name__ for k in ancestors if "Mixin" not in k.__name__), None),
        "config": base.to_json_string(),
        "fp32_modules": dict.fromkeys(("float16", "bfloat16"), diffusers_fp32_modules(base)),
        "tied": {},  # Its from_pretrained ties nothing, so a tied weight stands under each name.
    }


def _describe_transformers(base: Any) -> dict[str, Any]:
    ancestors = (k for k in type(base).__mro__ if k.__module__.startswith("transformers.models."))
    library_class = next((k.__name__ for k in ancestors if "PreTrained" not in k.__name__), None)
    config = copy.deepcopy(base.config)
    config.architectures = [type(base).__name__]
    with tempfile.TemporaryDirectory() as folder:
        save_custom_code(base, config, folder)
        code = {file.name: file.read_text(encoding="utf-8") for file in Path(folder).glob("*.py")}
    return {
        "library_class": library_class,
        "code": code,
        "config": config.to_json_string(),
        "generation_config": _generation_config(base),
        "conversions": used_conversions(base),
        "left_out": names_left_out(base),
        "tied": _tied_names(base),
        "fp32_modules": {
            name: fp32_modules(base, getattr(torch, name)) for name in ("float16", "bfloat16")
        },
    }


def _generation_config(model: Any) -> str | None:
    if not model.can_generate():
        return None
    return str(model.generation_config.to_json_string(keys_to_pop=["compile_config"]))


def _tied_names(model: Any) -> dict[str, str]:
    """Each weight that `from_pretrained` will tie again, with the one that it is tied to."""
    parameters = {
        base_name(canonical(name)): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not is_saved_copy(name)
    }
    return {
        name: source
        for name, source in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if name in parameters and parameters[name] is parameters.get(source)
    }


def _describe_adapters(model: Any, base: Any) -> dict[str, Any]:
    configs = {}
    for name, config in model.peft_config.items():
        config = copy.copy(config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or source_of(base) or None
        # With no task, PEFT's Auto classes find the base model by this.
        names = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else names)
            configs[name] = Path(folder, ADAPTER_CONFIG).read_text(encoding="utf-8")
    layers = {canonical(path): layer for path, layer in base.named_modules() if is_adapted(layer)}
    # After `inject_adapter_in_model`, only the layers know.
    active = (name for layer in layers.values() for name in layer.active_adapters)
    return {
        "configs": configs,
        "active": list(dict.fromkeys(active)),
        "layers": {path: _describe_layer(layer) for path, layer in layers.items()},
        "trainable": [canonical(name) for name, p in base.named_parameters() if p.requires_grad],
        "is_wrapped": model is not base,  # False after transformers' own add_adapter
        "with_embeddings": is_pretrained_model(base) and _adapter_needs_embeddings(base),
    }


def _describe_layer(layer: Any) -> dict[str, Any]:
    """What decides the layer's output, and is neither in the config nor in the `state_dict`."""
    state = {"active": list(layer.active_adapters), "disabled": bool(layer.disable_adapters)}
    if not inherits_from(layer, "peft", "BaseTunerLayer"):
        return state
    scaling = vars(layer).get("scaling")
    factors = scaling.items() if isinstance(scaling, dict) else ()
    return state | {
        "merged": list(layer.merged_adapters),
        "scaling": {name: float(each) for name, each in factors if isinstance(each, int | float)},
        "samples": {name: sample_of(tensor) for name, tensor in fixed_tensors(layer).items()},
    }


def _adapter_needs_embeddings(base: Any) -> bool:
    """As PEFT decides it, but without asking the hub."""
    with contextlib.suppress(NotImplementedError):
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        if any(inherits_from(layer, "peft", "LoraLayer") for layer in layers):
            return True
    if not base.name_or_path:
        return False
    with contextlib.suppress(OSError, AttributeError):
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
        return bool(original.vocab_size != base.config.vocab_size)
    return False


def _preprocessor_files(owners: Sequence[object]) -> dict[str, Tensor]:
    """By name, as tensors of bytes. The first owner's files win."""
    files: dict[str, Tensor] = {}
    for owner in owners:
        for value in getattr(owner, "__dict__", {}).values():
            if inherits_from(value, "transformers", *_PREPROCESSORS):
                files = _files_of(value) | files
    return files


def _files_of(preprocessor: Any) -> dict[str, Tensor]:
    state = repr((preprocessor, getattr(preprocessor, "chat_template", None)))
    if preprocessor not in _written or _written[preprocessor][0] != state:
        with tempfile.TemporaryDirectory() as folder:
            preprocessor.save_pretrained(folder)
            paths = [path for path in Path(folder).rglob("*") if path.is_file()]
            files = {
                path.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(path, np.uint8))
                for path in paths
            }
        _written[preprocessor] = state, files
    return _written[preprocessor][1]
