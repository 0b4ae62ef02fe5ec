"""The allow-list of operations that treat each token alone, wherever it stands."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.rules.common import argument
from lightning_sharded.parallel.tensor.activations.rules.elementwise import (
    COMPARISONS,
    ELEMENTWISE_FUNCTIONS,
    OPERATORS,
)
from lightning_sharded.tensors.lazy import METADATA
from lightning_sharded.tensors.rules import is_torchs
from lightning_sharded.tensors.upstream import called_name, tree_leaves

_ELEMENTWISE = frozenset(
    f"{ELEMENTWISE_FUNCTIONS} {OPERATORS} {COMPARISONS} where dropout clone contiguous detach "
    "to type_as float double half bfloat16".split()
)
_ALONG_A_DIMENSION = {
    **dict.fromkeys("mean sum var std amax softmax glu cat".split(), 1),
    **dict.fromkeys(["chunk", "split"], 2),
}
"""With the position of their `dim` argument."""
_NORMS = ("layer_norm", "rms_norm")
# Code that reads the number of tokens may compute with it.
_BOOKKEEPING = METADATA - {"shape", "size", "numel", "nelement", "__len__"}
_BOOKKEEPING |= {"register_hook", "untyped_storage", "_base"}


def is_tokenwise(positions: torch.Size, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call would give each token the same result among other tokens, or uses none."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    have_tokens = [each.ndim == 3 and each.shape[:2] == positions for each in tensors]
    name = called_name(func)
    if not any(have_tokens) or name in _BOOKKEEPING:
        return True
    others = (each for each, has in zip(tensors, have_tokens, strict=True) if not has)
    if not is_torchs(func) or any(other.ndim > 1 for other in others):
        return False
    if name in _ALONG_A_DIMENSION:
        dim = argument(args, kwargs, _ALONG_A_DIMENSION[name], "dim")
        keeps_dimension = name in ("softmax", "glu", "cat", "chunk", "split") or kwargs.get(
            "keepdim"
        )
        return type(dim) is int and dim in (-1, 2) and bool(keeps_dimension)
    if name in _NORMS:
        return len(argument(args, kwargs, 1, "normalized_shape")) == 1
    return name in _ELEMENTWISE
