"""Merging PEFT's adapters into the base model, one layer at a time. PEFT does the arithmetic."""

import copy
import inspect
import itertools
import json
import logging
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from lightning_sharded.checkpoint.export.description import base_name, is_adapted
from lightning_sharded.checkpoint.export.four_bit import has_packed_weights
from lightning_sharded.checkpoint.export.rebuilt import RebuiltModel, calling_peft
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.hugging_face import inherits_from
from lightning_sharded.init.unread import ComputedTogether, Unread

log = logging.getLogger(__name__)

OUTPUT_TOLERANCE = 1e-4  # of the output's norm, in fp32
FROM_SVD = ("ADAMSS", "FROD", "OSF", "PSOFT")  # Its signs depend on the device and the dtype.
ADAPTER_ALONE = "Leave --merge out, to export the adapter alone."


def merged_model(
    description: dict[str, Any], weights: dict[str, Unread]
) -> tuple[dict[str, Any], dict[str, Unread]]:
    """Return the description and the weights of a plain model that computes what this one did.

    A layer is merged when one of its weights is read, which may raise a CheckpointError.
    """
    notes = description["adapters"]
    _require_mergeable(notes)
    rebuilt = RebuiltModel(description, weights, unpack=True)
    merged = _merged_weights(rebuilt)
    config, tied = json.loads(description["config"]), description["tied"]
    if has_packed_weights(weights):  # Packing the merged weights would lose the update.
        config.pop("quantization_config", None)
    if not all(_are_equal(merged, name, source) for name, source in tied.items()):
        config["tie_word_embeddings"], tied = False, {}
    _report_state(notes)
    return description | {"config": json.dumps(config), "tied": tied, "adapters": None}, merged


def _require_mergeable(notes: dict[str, Any]) -> None:
    for text in notes["configs"].values():
        fields = json.loads(text)
        if "num_virtual_tokens" in fields or fields["peft_type"] == "ADAPTION_PROMPT":
            raise CheckpointError("A learned prompt has no weights to merge. Leave --merge out.")
        if fields["peft_type"] in ("POLY", "XLORA"):
            raise CheckpointError(
                f"{fields['peft_type']} weighs its adapters anew for each input, so no merged "
                f"weights compute the same. {ADAPTER_ALONE}"
            )
        is_derived = (
            fields["peft_type"] in FROM_SVD or fields.get("save_precomputed_indices") is False
        )
        if is_derived and "layers" not in notes:
            raise CheckpointError(
                f"{fields['peft_type']} computes tensors from the base weights, and a checkpoint "
                "of release 0.4.0 cannot show that they come out the same again. Resume the run "
                "and save again, or leave --merge out."
            )


def _report_state(notes: dict[str, Any]) -> None:
    if "layers" not in notes:
        log.warning(
            "This checkpoint is from release 0.4.0, which did not note calls of merge_adapter, "
            "set_scale or disable_adapter_layers. If one was in effect at the save, the merged "
            "model is wrong: build the model in that state, load the checkpoint and save again."
        )
    elif all(layer["disabled"] or not layer["active"] for layer in notes["layers"].values()):
        log.warning(
            "The adapters were disabled at the save, so this is the base model. Leave --merge out "
            "to export them, or enable them before you save."
        )


def _merged_weights(rebuilt: RebuiltModel) -> dict[str, Unread]:
    """Under the base model's names. A layer's weights stay together, so few wait in memory."""
    layers = dict(_outermost_adapted(rebuilt.base, ""))
    groups: dict[str, dict[str, Unread]] = {}  # by adapted layer, or else by the weight's own name
    for full_name, weight in rebuilt.weights.items():
        if full_name.startswith(rebuilt.prefix):
            name = full_name.removeprefix(rebuilt.prefix)
            parents = itertools.accumulate(name.split("."), "{}.{}".format)
            groups.setdefault(next((p for p in parents if p in layers), name), {})[name] = weight
    for path, layer in layers.items():
        _require_values(rebuilt, path, layer, groups.get(path, {}))
    for layer, name, _ in rebuilt.wrongly_rebuilt():
        if not layer.merged or layer.disable_adapters:  # Otherwise its base layer is the result.
            raise CheckpointError(
                f"{name} is in no state_dict, and PEFT now makes other values for it than it did "
                "for training. Build the model as you did then, load the checkpoint into it, and "
                "call its merge_and_unload."
            )
    merged: dict[str, Unread] = {}
    for path, group in groups.items():
        if path not in layers:
            merged |= group
            continue
        originals = {base_name(name): weight for name, weight in reversed(group.items())}
        likes = {name: w.like for name, w in originals.items() if name in rebuilt.base_names}
        results = ComputedTogether(partial(_merge, path, layers[path], likes))
        merged |= {name: Unread(like, partial(results.read, name)) for name, like in likes.items()}
    return merged


def _outermost_adapted(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if is_adapted(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_adapted(child, f"{path}.{name}".lstrip("."))


def _require_values(
    rebuilt: RebuiltModel, path: str, layer: nn.Module, saved: dict[str, Unread]
) -> None:
    names = layer.state_dict(prefix=f"{path}.", keep_vars=True).keys()
    if lacking := [name for name in names if rebuilt.prefix + name in rebuilt.lacking]:
        raise CheckpointError(
            f"The checkpoint lacks {lacking[0]}, so the adapter cannot be merged. {ADAPTER_ALONE}"
        )
    if unknown := saved.keys() - names:
        raise CheckpointError(
            f"The checkpoint has {min(unknown)}, which the plain layer lacks, so the adapter "
            f"cannot be merged. The layer may be quantized, or of your own class. {ADAPTER_ALONE}"
        )


def _merge(path: str, layer: nn.Module, likes: dict[str, Tensor]) -> dict[str, Tensor]:
    """In fp32 at least, so that the writer rounds the result once."""
    dtypes = (like.dtype for like in likes.values() if like.is_floating_point())
    dtype = reduce(torch.promote_types, dtypes, torch.float32)
    with calling_peft(f"merge the adapter into {path}", ADAPTER_ALONE):
        # The copy reads the base weights. `kwargs` may hold views of a tied layer's parameters,
        # which cannot be copied.
        shared = [vars(module)["kwargs"] for module in layer.modules() if "kwargs" in vars(module)]
        layer = copy.deepcopy(layer, {id(kwargs): kwargs for kwargs in shared}).to(dtype)
        inputs = _random_inputs(layer, dtype)
        expected = None if inputs is None else layer(inputs)
        plain = _without_adapters(layer)
        # Some of PEFT's merges only come near to the layer, or leave a part of it out.
        is_same = expected is None or _is_close(plain(inputs), expected)
    results: dict[str, Tensor] = plain.state_dict(prefix=f"{path}.")
    if not is_same or results.keys() != likes.keys():
        raise CheckpointError(
            f"After PEFT's merge, a plain {path} does not compute what it did with the adapter. "
            f"{ADAPTER_ALONE}"
        )
    return results


def _without_adapters(module: Any) -> nn.Module:
    """Return plain layers that compute what the module does in its present state."""
    if is_adapted(module):
        if is_adapted(inner := dict(module.named_children()).get("base_layer", nn.Identity())):
            module.base_layer = _without_adapters(inner)
        module = _unloaded(module)
    for name, child in list(module.named_children()):
        setattr(module, name, _without_adapters(child))
    plain: nn.Module = module
    return plain


def _unloaded(layer: Any) -> nn.Module:
    is_merged = isinstance(layer, BaseTunerLayer) and layer.merged
    if is_merged and layer.disable_adapters:
        layer.unmerge()
    # Once a layer has merged any adapter, its forward applies no other.
    merge = not (is_merged or layer.disable_adapters)
    plain: nn.Module
    if hasattr(layer, "unload_and_optionally_merge_module"):
        plain = layer.unload_and_optionally_merge_module(merge, False, None)
        return plain
    if merge:
        layer.merge()
    plain = layer.get_base_layer()
    return plain


def _random_inputs(layer: Any, dtype: torch.dtype) -> Tensor | None:
    """Return None for a layer whose inputs are not known, such as a stack of experts."""
    base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
    if base is None or len(inspect.signature(base.forward).parameters) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    if isinstance(base, nn.Embedding):
        return torch.randint(base.num_embeddings, (2, 32), generator=generator)
    if isinstance(base, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sizes = (2 * size * gap for size, gap in zip(base.kernel_size, base.dilation, strict=True))
        shape = (2, base.in_channels, *sizes)
    elif type(base).forward is nn.Linear.forward:
        shape = (2, 4, base.in_features)
    elif inherits_from(base, "transformers", "Conv1D"):
        shape = (2, 4, base.nx)
    else:
        return None
    return torch.randn(shape, generator=generator, dtype=dtype)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool(torch.dist(found, expected) <= OUTPUT_TOLERANCE * expected.norm())


def _are_equal(weights: dict[str, Unread], name: str, other: str) -> bool:
    """Whether two weights can stay tied. An adapter may have changed one, or both alike."""
    if name not in weights or other not in weights or weights[name].read is weights[other].read:
        return True
    first = weights[name].read()
    return torch.equal(first, weights[other].read().to(first.dtype))
