"""Attention over each sample's own tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.parallel.padding.tokens import Report, Tokens, sizes_of_gradient
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LARGEST_HIDING = -1e4  # of the numbers that a mask adds to a score, to hide it


def attention_arguments(tokens: Tokens, func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Return them by name, if the call is torch's attention among these tokens, with a mask."""
    if func is not F.scaled_dot_product_attention:
        return None
    given: dict[str, Any] = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    for tensor in map(given.get, _ARGUMENTS[:3]):
        if type(tensor) is not Tensor or tensor.is_nested or tensor.ndim != 4:
            return None
        if tensor.shape[::2] != tokens.shape:
            return None
    if (mask := given.get("attn_mask")) is None:
        return given if given.get("is_causal") and tokens.is_trailing else None
    is_usual = type(mask) is Tensor and mask.ndim == 4 and mask.shape[3] == tokens.shape[1]
    return given if is_usual else None


def on_own_heads(mode: TorchFunctionMode, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Return the attention of split heads, with `mode` seeing the call on this rank's. Or None."""
    if func is not F.scaled_dot_product_attention or not args or type(args[0]) is not SplitTensor:
        return None
    with mode:
        result: Tensor = SplitTensor.__torch_function__(func, (SplitTensor,), args, kwargs)
    return result


def hidden_keys_seen(tokens: Tokens, mask: Tensor) -> Tensor:
    """Return how many keys at hidden positions the mask shows to a real token's query."""
    is_shown = mask.detach() if mask.dtype == torch.bool else mask.detach() > _LARGEST_HIDING
    if mask.dtype != torch.bool:  # A query that is shown nothing attends to all keys alike.
        is_shown = is_shown | ~is_shown.any(3, keepdim=True)
    by_key = (is_shown & tokens.is_kept[:, None, :, None]).any(2)
    return (by_key & ~tokens.is_kept[:, None]).count_nonzero().float()


class AttentionByRow(TorchFunctionMode):
    """Calls torch's attention for each sample, on the span from its first token to its last."""

    def __init__(self, tokens: Tokens, report: Report) -> None:
        super().__init__()
        self._tokens, self._report = tokens, report

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tokens, kwargs = self._tokens, kwargs or {}
        if (result := on_own_heads(self, func, args, kwargs)) is not None:
            return result
        if (given := attention_arguments(tokens, func, args, kwargs)) is None:
            return func(*args, **kwargs)
        samples, positions = tokens.shape
        inputs = [given.pop(name) for name in _ARGUMENTS[:3]]
        if (mask := given.pop("attn_mask", None)) is not None:
            if torch.is_grad_enabled() and mask is not tokens.checked_mask:
                tokens.checked_mask = None if mask.requires_grad else mask
                self._report(hidden_keys_seen(tokens, mask))
            mask = mask.expand(samples, -1, positions, -1).split(1)
        # One split for each tensor, since the backward of each slice would be as large as all.
        by_sample = zip(*(_spans_of(tensor, tokens) for tensor in inputs), strict=True)
        results = []
        for sample, (query, key, value) in enumerate(by_sample):
            start, length = tokens.spans[sample]
            if length:
                span = slice(start, start + length)
                own_mask = None if mask is None else mask[sample][..., span, span]
                results.append(func(query, key, value, attn_mask=own_mask, **given))
        return _padded(results, tokens, self._report)


def _pieces(tokens: Tokens) -> list[int]:
    """The lengths of all samples' padding before, span and padding after, in a row."""
    positions = tokens.shape[1]
    return [
        n for start, length in tokens.spans for n in (start, length, positions - start - length)
    ]


def _spans_of(tensor: Tensor, tokens: Tokens) -> list[Tensor]:
    spans = tensor.transpose(1, 2).flatten(0, 1).split(_pieces(tokens))[1::3]
    return [span.transpose(0, 1)[None] for span in spans]


def _padded(results: list[Tensor], tokens: Tokens, report: Report) -> Tensor:
    spans = (result[0].transpose(0, 1) for result in results)
    _, heads, _, width = results[0].shape
    zero = results[0].new_zeros(())
    pieces = [
        next(spans) if index % 3 == 1 else zero.expand(length, heads, width)
        for index, length in enumerate(_pieces(tokens))
        if length
    ]
    joined, is_kept = torch.cat(pieces), tokens.is_kept
    if joined.requires_grad:
        joined.register_hook(
            lambda grad: (
                None if grad is None else report(sizes_of_gradient(grad.flatten(1), is_kept)[0])
            )
        )
    return joined.unflatten(0, tokens.shape).transpose(1, 2)
