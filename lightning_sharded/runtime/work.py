"""How much work a batch is: its samples, its tokens, and the model's FLOPs for them."""

import math
import time
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.data.peers import arrays_in
from lightning_sharded.init.hugging_face import is_pretrained_model
from lightning_sharded.parallel.tensor.linears.layers import is_linear, linear_kind, widths_of
from lightning_sharded.tensors.nested import entry_of


def _main_tensor(batch: Any) -> Tensor | None:
    arrays = chain(arrays_in(entry_of(batch, "input_ids")), arrays_in(batch))
    return next((each for each in arrays if isinstance(each, Tensor)), None)


def has_tokens(tensor: Tensor) -> bool:
    """Whether it is taken for token ids of (samples, tokens), or for their features."""
    return tensor.ndim == (3 if tensor.is_floating_point() else 2)


def samples_and_tokens(batch: Any) -> tuple[int, int] | None:
    """Return the shape of a batch as `plan` takes it, or None if it has no tensor that tells."""
    main = _main_tensor(batch)
    if main is not None and main.ndim == 1:  # as labels or indices that come first
        main = next((t for t in arrays_in(batch) if isinstance(t, Tensor) and t.ndim > 1), None)
    return None if main is None else (len(main), main.shape[1] if has_tokens(main) else 1)


def count_samples(batch: Any) -> int:
    """Return the length of the batch's `input_ids` or first tensor, or 1 if it has none."""
    main = _main_tensor(batch)
    return 1 if main is None else len(main)


def token_ids(batch: Any) -> Tensor | None:
    """Return the batch's `input_ids` or first tensor, if that has rows of integers."""
    main = _main_tensor(batch)
    is_ids = main is not None and main.ndim > 1 and main.dtype in (torch.int32, torch.int64)
    return main if is_ids else None


def count_tokens(batch: Any) -> Tensor | int:
    """Return the number of token ids, less those that an `attention_mask` calls padding."""
    if (ids := token_ids(batch)) is None:
        return 0
    mask = entry_of(batch, "attention_mask")
    has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    return torch.count_nonzero(mask) if has_mask else ids.numel()


class ModelFlops:
    """The usual estimate for a transformer's training step. It leaves recomputation out.

    A matrix costs 2 FLOPs for each element and token, in each of the passes that it takes part in:
    forward, backward to its input, and backward to itself unless it is frozen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._per_token = _flops_of_matrices(model, share=1.0)
        self._per_pair = 0  # of tokens, in attention
        for module in model.modules():
            children = dict(module.named_children())
            output = next((children[n] for n in _ATTENTION_OUTPUTS if n in children), None)
            # State-space layers have heads too, so only the name tells.
            is_attention = "attention" in type(module).__name__.lower()
            if is_attention and output is not None and is_linear(output):
                self._per_pair += 12 * widths_of(output)[0]

    def per_token(self, length: int) -> float:
        """Return the FLOPs for one token of a sequence of this length."""
        return self._per_token + self._per_pair * length


_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "c_proj", "wo", "o", "proj", "dense")


def _flops_of_matrices(module: nn.Module, share: float, config: Any = None) -> float:
    """`share` is the fraction of the tokens that the module sees."""
    if isinstance(module, nn.Embedding):
        return 0.0
    config = module.config if is_pretrained_model(module) else config
    flops = 0.0
    for parameter in module.parameters(recurse=False):
        if parameter.ndim > 1:
            is_packed = not linear_kind(module).stores_matrix
            elements = math.prod(widths_of(module)) if is_packed else parameter.numel()
            flops += share * elements * (6 if parameter.requires_grad else 4)
    for name, child in module.named_children():
        used = _share_of_each_expert(child, config) if name == "experts" else 1.0
        flops += _flops_of_matrices(child, share * used, config)
    return flops


def _share_of_each_expert(experts: nn.Module, config: Any) -> float:
    count = (
        len(experts) if isinstance(experts, nn.ModuleList) else getattr(experts, "num_experts", 0)
    )
    chosen = getattr(config, "num_experts_per_tok", None)
    return chosen / count if chosen and count else 1.0


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOPs a second of a large matrix product, for a device with no known figure."""
    best = 0.0
    for size in (256, 256, 512, 1024, 2048, 4096, 8192, 8192):  # The first also warms up.
        matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds = time.perf_counter() - start
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.02 and size > 256:
            break
    return best
