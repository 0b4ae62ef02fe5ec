"""Operations that treat each element alone: arithmetic, activations, conversions and dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.rules.common import (
    Arguments,
    Options,
    all_fit,
    argument,
    has_one_layout,
    like,
    own_share,
    view_like,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SEQUENCE, SplitTensor
from lightning_sharded.tensors.rules import Rules

RULES = Rules()
ELEMENTWISE_FUNCTIONS = (
    "add sub subtract mul multiply div divide true_divide rsub pow neg negative square sqrt rsqrt "
    "reciprocal abs sign exp expm1 log log1p erf sin cos tanh sigmoid clamp clip clamp_min "
    "clamp_max maximum minimum lerp addcmul nan_to_num masked_fill relu relu6 gelu silu leaky_relu "
    "elu selu celu mish softplus softsign log_sigmoid hardswish hardtanh hardsigmoid"
)
OPERATORS = "__rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __and__ __or__ __invert__"
COMPARISONS = "gt ge lt le eq ne __eq__ __ne__ isnan isinf isfinite"


@RULES.add(f"{ELEMENTWISE_FUNCTIONS} {OPERATORS} {COMPARISONS} clone")
def elementwise(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    """Run an elementwise function on the parts, or return None if the operands are cut unalike."""
    if not kwargs and len(args) == 2 and type(model := args[0]) is SplitTensor:
        # The usual call, such as `x * cos`, needs none of the checks below.
        other, cut = args[1], model.cut
        if type(other) is SplitTensor and other.cut is cut:
            return like(model, func(model.part, other.part))
        if type(other) is Tensor and other.ndim < -cut.dim and not other.requires_grad:
            return like(model, func(model.part, other))
    if kwargs.get("inplace"):
        return _in_place(func, args, kwargs)
    operands = (*args, *kwargs.values())
    splits = [operand for operand in operands if type(operand) is SplitTensor]
    if not (splits and all_fit(operands, splits[0].cut)):
        return None
    return like(splits[0], _on_parts(func, args, kwargs, splits[0]))


def _on_parts(func: Any, args: Arguments, kwargs: Options, model: SplitTensor) -> Any:
    cut, peers = model.cut, model.peers
    options = {key: own_share(value, cut, peers) for key, value in kwargs.items()}
    return func(*[own_share(value, cut, peers) for value in args], **options)


@RULES.add(" ".join(f"{name}_" for name in f"{ELEMENTWISE_FUNCTIONS} copy zero fill".split()))
def _in_place(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    target = args[0]
    if not (isinstance(target, SplitTensor) and target.is_unbuilt()):
        return None
    if not all_fit((*args, *kwargs.values()), target.cut):
        return None
    _on_parts(func, args, kwargs, target)
    target.follow_write()
    return target


@RULES.add("where")
def _where(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    # With one argument, it gives indices.
    return elementwise(func, args, kwargs) if len(args) + len(kwargs) == 3 else None


@RULES.add("to type_as type float double half bfloat16")
def _conversion(func: Any, args: Arguments, kwargs: Options) -> Any:
    first, *rest = (value.part if isinstance(value, SplitTensor) else value for value in args)
    if any(isinstance(value, SplitTensor) for value in kwargs.values()):
        return None
    part = func(first, *rest, **kwargs)
    if not isinstance(args[0], SplitTensor) or not isinstance(part, Tensor):
        return part
    if part.device != first.device:
        return None
    return args[0] if part is first else like(args[0], part)


@RULES.add("contiguous")
def _contiguous(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    split: SplitTensor = args[0]
    if not has_one_layout(split):
        return None
    part = func(split.part, *args[1:], **kwargs)
    if split.has_gaps:
        whole = split.on_meta()
        is_same = func(whole, *args[1:], **kwargs) is whole
        return split if is_same else like(split, part.clone() if part is split.part else part)
    if part is not split.part:
        return like(split, part)
    # A part with one head is contiguous where the whole tensor may not be.
    return (
        split if part.shape[split.cut.dim] > 1 else view_like(func, args, kwargs, part, split.cut)
    )


@RULES.add("is_contiguous")
def _is_contiguous(func: Any, args: Arguments, kwargs: Options) -> Any:
    if args[0].has_gaps:
        return func(args[0].on_meta(), *args[1:], **kwargs)
    return _of_the_part(func, args, kwargs) if has_one_layout(args[0]) else None


@RULES.add("new_empty")
def _new_empty(func: Any, args: Arguments, kwargs: Options) -> Any:
    """Code that makes one with other last dimensions then fills it from split tensors."""
    split, sizes = (
        args[0],
        args[1] if len(args) == 2 and isinstance(args[1], SEQUENCE) else args[1:],
    )
    if type(split) is SplitTensor and len(sizes) == split.ndim and not kwargs:
        kept = split.ndim + split.cut.dim + 1
        if kept < split.ndim and tuple(sizes[:kept]) == split.shape[:kept]:
            return like(split, split.part.new_empty(*split.part.shape[:kept], *sizes[kept:]))
    return _of_the_part(func, args, kwargs)


@RULES.add("new_zeros new_ones new_full new_tensor")
def _of_the_part(func: Any, args: Arguments, kwargs: Options) -> Any:
    if any(isinstance(value, SplitTensor) for value in (*args[1:], *kwargs.values())):
        return None
    return func(args[0].part, *args[1:], **kwargs)


@RULES.add("empty_like zeros_like ones_like full_like")
def _blank(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    is_simple = not kwargs.get("requires_grad") and kwargs.get("device") is None
    has_tensors = any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
    return elementwise(func, args, kwargs) if is_simple and not has_tensors else None


@RULES.add("detach")
def _detach(func: Any, args: Arguments, kwargs: Options) -> Tensor:
    return view_like(func, args, kwargs, args[0].part.detach(), args[0].cut)


@RULES.add("layer_norm rms_norm")
def _norm(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    normalized = argument(args, kwargs, 1, "normalized_shape")
    if not isinstance(args[0], SplitTensor) or isinstance(normalized, int):
        return None
    return elementwise(func, args, kwargs) if len(normalized) < -args[0].cut.dim else None


@RULES.add("dropout")
def _dropout(func: Any, args: Arguments, kwargs: Options) -> Tensor | None:
    if func is not F.dropout:
        return None
    split: SplitTensor = args[0]
    probability = argument(args, kwargs, 1, "p", 0.5)
    if not (argument(args, kwargs, 2, "training", True) and probability):
        return split
    if argument(args, kwargs, 3, "inplace") and not split.is_unbuilt():
        return None
    # All peers draw the whole mask, so that their generators stay equal.
    order = split.part.dim_order() if not split.part.is_contiguous() else range(split.ndim)
    ones = torch.empty_permuted(split.shape, list(order), dtype=split.dtype, device=split.device)
    mask = own_share(func(ones.fill_(1), probability), split.cut, split.peers).clone()
    if not argument(args, kwargs, 3, "inplace"):
        return like(split, split.part * mask)
    split.part.mul_(mask)
    split.follow_write()
    return split
