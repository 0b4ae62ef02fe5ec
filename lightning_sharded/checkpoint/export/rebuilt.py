"""A checkpoint's PEFT model, built again with its base weights left on disk.

Many methods hold tensors that are in no `state_dict`: OFT's indices, FourierFT's frequencies,
PSOFT's SVD of the base weight. On the meta device those would have no values. So PEFT builds its
layers on the CPU, as it does for `PeftModel.from_pretrained`, around weights that are read each
time it uses one.
"""

import contextlib
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.integrations import init_empty_weights
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.checkpoint.export.architecture import build_model, is_of_diffusers
from lightning_sharded.checkpoint.export.description import (
    base_name,
    fixed_tensors,
    is_saved_copy,
    sample_of,
)
from lightning_sharded.checkpoint.export.four_bit import unpacked, without_packed
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.upstream import tensor_without_storage

SAMPLE_TOLERANCE = 0.01  # The training run may have held the tensor in bf16.


class OnDisk(LazyTensor):
    """A weight of the base model. Each use reads a copy, so a write to it is lost.

    That is meant: what a method does to the base weights at the start is in the checkpoint already.
    """

    source: Unread

    @staticmethod
    def __new__(cls, source: Unread):  # type: ignore[no-untyped-def]
        """Make a tensor whose values `source` reads."""
        tensor = tensor_without_storage(cls, source.like.shape, source.like.dtype)
        tensor.source = source
        return tensor

    @override
    def materialize(self) -> Tensor:
        return self.source.read()

    @override
    def detach(self) -> "OnDisk":  # nn.Parameter() needs this and the next to keep the class.
        return OnDisk(self.source)

    @override
    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    @override
    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return nn.Parameter(self.materialize(), requires_grad=False)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.compute(func, args, kwargs or {})


@contextlib.contextmanager
def calling_peft(action: str, fix: str) -> Iterator[None]:
    """Turn PEFT's refusals, which have many classes, into ours. Its warnings are for training."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"PEFT cannot {action} ({cause}). {fix}") from error


class RebuiltModel:
    """The model as it was at the save, in eval mode. Only the adapters are in memory.

    Args:
        description: What `description.py` has noted of the model.
        unpack: Whether 4-bit weights are needed, which takes bitsandbytes.

    Attributes:
        model: The `PeftModel`, even if the user had none.
        base: The transformers model in it.
        base_names: Those in its `state_dict` before it had adapters.
        prefix: What the names of `base` have before them in `model`.
        weights: The checkpoint's, under the names of `model`.
        lacking: The names in `model` that got no values from the checkpoint.
        untied: The names of tensors that PEFT ties, and that differ in the checkpoint.
        rescaled: The adapters whose scale is not the one that their config gives.
    """

    def __init__(self, description: dict[str, Any], weights: dict[str, Unread], unpack: bool):
        notes = description["adapters"]
        self._layer_notes = notes.get("layers", {})
        with init_empty_weights():  # Buffers keep their values, such as an embedding's scale.
            self.base = build_model(description)
        if not is_of_diffusers(description):
            self.base.tie_weights()
        self.base_names = set(self.base.state_dict())
        weights = unpacked(weights, self.base) if unpack else without_packed(weights)
        self._put_on_disk(weights)
        fix = "Load the model with load_from_checkpoint, and call its save_pretrained."
        with calling_peft("build the adapters again from their configs", fix):
            self.model = _with_adapters(self.base, notes["configs"])
            # Release 0.4.0 noted only this, and nothing for each layer.
            if notes["active"] and isinstance(self.model.base_model, BaseTuner):
                self.model.base_model.set_adapter(notes["active"])
        path = next(path for path, module in self.model.named_modules() if module is self.base)
        self.prefix = f"{path}."
        added = "" if notes["is_wrapped"] else self.prefix
        self.weights = {added + name: weight for name, weight in weights.items()}
        self._load()
        self.rescaled: set[str] = set()
        with calling_peft("build the adapters again from their configs", fix):
            for path, state in self._layer_notes.items():
                self._restore(self.base.get_submodule(path), state)
        self.model.eval()

    def _put_on_disk(self, weights: dict[str, Unread]) -> None:
        """An adapter alone needs no base weights, so zeros stand in for those that it lacks."""
        originals = {base_name(n): w for n, w in weights.items() if not is_saved_copy(n)}
        made: dict[int, nn.Parameter] = {}  # PEFT looks for tied weights.

        def on_disk(name: str, empty: nn.Parameter) -> nn.Parameter:
            source = originals.get(name)
            if source is None or source.like.dtype.itemsize == 1:
                source = Unread(empty, partial(torch.zeros, empty.shape, dtype=empty.dtype))
            return made.setdefault(id(empty), _parameter(source))

        replace_parameters(self.base, on_disk)

    def _load(self) -> None:
        made: dict[int, nn.Parameter] = {}

        def as_saved(name: str, parameter: nn.Parameter) -> nn.Parameter:
            if not (isinstance(parameter, OnDisk) and name in self.weights):
                return parameter
            return made.setdefault(id(self.weights[name].read), _parameter(self.weights[name]))

        replace_parameters(self.model, as_saved)  # The user may have tied or untied weights.
        state = self.model.state_dict(keep_vars=True)
        for name in sorted(self.weights.keys() - state.keys()):
            if self.model.peft_config.keys() & name.split("."):
                raise CheckpointError(
                    f"{name} belongs to a layer that your own class adds, which export cannot "
                    "build. Load the model with load_from_checkpoint, and call its save_pretrained."
                )
        views = _tied_views(state)
        loaded = set()
        for name, tensor in state.items():
            if name in self.weights and id(tensor) not in loaded:
                loaded.add(id(tensor))
                if not isinstance(tensor, OnDisk):  # In place, since layers may share the object.
                    tensor.data = self.weights[name].read()
        self.lacking = {name for name, tensor in state.items() if id(tensor) not in loaded}
        for name, view in views.items():  # As PEFT loads: the last of the tied ones wins.
            if view.shape == state[name].shape:
                view.copy_(state[name].data)
        self.untied = [n for n, view in views.items() if not torch.equal(view, state[n].to(view))]

    def _restore(self, layer: Any, state: dict[str, Any]) -> None:
        layer.set_adapter(state["active"])
        layer.enable_adapters(not state["disabled"])
        if isinstance(layer, BaseTunerLayer):
            layer.merged_adapters = list(state["merged"])
            for adapter, factor in state["scaling"].items():
                if layer.scaling[adapter] != factor:
                    layer.scaling[adapter] = factor
                    self.rescaled.add(adapter)

    def wrongly_rebuilt(self) -> Iterator[tuple[Any, str, Tensor]]:
        """Yield the layer, name and value of each tensor that was another in the training run."""
        for path, state in self._layer_notes.items():
            layer, samples = self.base.get_submodule(path), state.get("samples", {})
            for name, tensor in fixed_tensors(layer).items():
                if name in samples and not _is_sample_of(samples[name], tensor):
                    yield layer, f"{path}.{name}", tensor


def replace_parameters(
    model: nn.Module, replace: Callable[[str, nn.Parameter], nn.Parameter]
) -> None:
    """Put `replace(name, parameter)` in the place of each parameter, under each of its names."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        parameter_slots(model.get_submodule(path))[attribute] = replace(name, parameter)


def _parameter(source: Unread) -> nn.Parameter:
    return nn.Parameter(OnDisk(source), requires_grad=False)


def _tied_views(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in memory that share it with another, as `ensure_weight_tying` makes them."""
    tensors = {name: each for name, each in state.items() if not isinstance(each, OnDisk)}
    users = Counter(tensor.data_ptr() for tensor in set(tensors.values()))
    return {name: tensor.data for name, tensor in tensors.items() if users[tensor.data_ptr()] > 1}


def _with_adapters(base: nn.Module, texts: dict[str, str]) -> Any:
    configs = {name: _config(text) for name, text in texts.items()}
    (first, config), *others = configs.items()
    if config.peft_type == peft.PeftType.XLORA:  # It loads the others, from paths in its config.
        others = []
    is_mixed = any(other.peft_type != config.peft_type for _, other in others)
    model = peft.get_peft_model(base, config, first, mixed=is_mixed)
    for name, other in others:
        model.add_adapter(name, other)
    return model


def _config(text: str) -> Any:
    # The first two may need data or files, and the checkpoint has their result. The config of the
    # base model already counts replicated layers.
    done = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM", "layer_replication": None}
    fields = {key: done.get(key, value) for key, value in json.loads(text).items()}
    return peft.PeftConfig.from_peft_type(**fields | {"inference_mode": False})


def _is_sample_of(sample: dict[str, Any], tensor: Tensor) -> bool:
    found = sample_of(tensor)
    if not tensor.is_floating_point() or found["shape"] != sample["shape"]:
        return found == sample
    distance = math.dist(found["values"], sample["values"])
    return distance <= SAMPLE_TOLERANCE * math.hypot(*sample["values"])
