"""What a proxy does above autograd: sharded copies, and assignments to `.data` and `.grad`."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.upstream import (
    GRADIENT_ATTRIBUTE,
    as_plain_tensors,
    tree_leaves,
    tree_map_only,
)
from lightning_sharded.tensors.whole import upstream
from lightning_sharded.tensors.whole.access import Values
from lightning_sharded.tensors.whole.parts import Recipe
from lightning_sharded.tensors.whole.proxies import LogicalTensor, Proxy
from lightning_sharded.tensors.whole.writes import compare_operands, constants_in, is_ranks_own

RULES = Rules()
Arguments = tuple[Any, ...]
Options = dict[str, Any]

WEIGHT = "_sharded2d_weight"
"""The attribute by which a parameter knows the engine's record of it."""


def _empty_like(proxy: Proxy) -> Tensor:
    """For an argument of which only the dtype and the device count."""
    with as_plain_tensors():
        return torch.empty(0, dtype=proxy.dtype, device=proxy.device)


@RULES.add("new new_tensor new_empty new_zeros new_ones new_full new_empty_strided")
def _new(func: Any, args: Arguments, kwargs: Options) -> Any:
    if not (args and isinstance(args[0], Proxy)):
        return NotImplemented
    return func(_empty_like(args[0]), *args[1:], **kwargs)


@RULES.add(
    "to type_as cpu cuda float double half bfloat16 clone zeros_like ones_like empty_like full_like"
)
def _sharded_copy(func: Any, args: Arguments, kwargs: Options) -> Any:
    """A copy that needs no gradient stays sharded, as an average of the weights should."""
    source, is_blank = args[0] if args else None, func.__name__.endswith("_like")
    if not isinstance(source, LogicalTensor):
        return NotImplemented
    with as_plain_tensors():
        is_tracked = torch.is_grad_enabled() and source.requires_grad and not is_blank
    layout = kwargs.get("memory_format", torch.preserve_format), kwargs.get("layout", torch.strided)
    is_dense = layout[0] in (torch.preserve_format, torch.contiguous_format)
    if is_tracked or not is_dense or layout[1] != torch.strided or kwargs.get("requires_grad"):
        return NotImplemented
    if is_blank and any(isinstance(value, Tensor) for value in tree_leaves((args[1:], kwargs))):
        return NotImplemented
    values = source._sharded_values
    access = values.access
    others, kwargs = tree_map_only(Tensor, _empty_like, (args[1:], kwargs))
    if access.mirrors.is_ahead(values):  # Updating the shards would take all ranks.
        return NotImplemented
    local = func(values.local, *others, **kwargs)
    device = local.device
    if values.is_offloaded:  # Where the result acts, and whether it is a copy, shows on a stub.
        stub = _empty_like(source)
        result = func(stub, *others, **kwargs)
        if result is stub:
            return source
        device, local = result.device, local.clone() if local is values.local else local
    if local is values.local:
        return source
    if local.is_meta:
        return values.sharding.template(local.dtype).clone()
    recipe = None
    step = repr((func.__name__, constants_in((others, kwargs)), local.dtype))
    if is_blank:
        template = values.sharding.template(values.local.dtype)
        on_device = kwargs | {"device": device}
        recipe = Recipe(lambda: func(template, *others, **on_device), (), (step,))
    elif (earlier := access.recipe_of(values)) is not None:
        history = (*earlier.history, step)
        recipe = Recipe(lambda: func(earlier.make(), *others, **kwargs), earlier.sources, history)
    elif not (access.in_spmd_region or values.is_whole):
        return NotImplemented  # One rank alone could not read a sharded copy.
    return LogicalTensor.over(access.derive(values, local, device, recipe))


def values_like(model: Values, source: Tensor) -> Values:
    """Values that are those of `source`, and that stay so. They are sharded as `model` if they fit.

    All ranks must call it, unless `source` is sharded in that way already.
    """
    access, sharding = model.access, model.sharding
    if isinstance(source, LogicalTensor) and source._sharded_values.sharding == sharding:
        if access.in_spmd_region or not (model.is_shared and is_ranks_own(source)):
            source._sharded_values.is_shared |= model.is_shared
            return source._sharded_values
    if isinstance(source, LogicalTensor) and is_ranks_own(source):
        if source._sharded_values.is_at_hand:  # Its memory is then as a plain tensor's.
            source = source._sharded_values.local.detach()
    is_own = model.key is None and not (model.is_shared or access.in_spmd_region)
    whole = materialized(source.detach()).to_dense()
    if not (is_own or access.in_spmd_region):
        if (combine := compare_operands(access, [whole], ())) is not None:
            whole, is_own = (combine(whole), False) if model.is_shared else (whole, True)
    if is_own or whole.shape != sharding.shape or model.is_at_hand:
        fits = whole.shape == sharding.shape and not is_own
        values = Values(
            access,
            sharding if fits else Sharding.whole(access.mesh, whole.shape),
            whole.contiguous(),
        )
        values.is_shared = model.is_shared
        return values
    shard = sharding.share_of(whole)
    if whole.device == model.device:
        shard = shard.to(model.local.device)
    values = Values(access, sharding, shard, whole.device)
    values.is_shared = model.is_shared
    if not (access.in_spmd_region or values.is_whole):
        access.barrier(Label.WRITE)
        access.publish([values], are_copies=True)
    # The caller may still write to a plain tensor that it has assigned.
    is_plain = not isinstance(source, Proxy) and source.layout == torch.strided
    is_alias = is_plain and upstream.shares_storage(whole, source)
    if is_alias and 0 not in whole.stride() and not whole.is_inference():
        access.mirrors.attach(values, whole)
    return values


@RULES.add("data")
def _data(func: Any, args: Arguments, kwargs: Options) -> Any:
    if func.__name__ != "__set__":
        # torch makes this alias past its dispatcher, where 2.11 would give a stock DTensor.
        is_ours = upstream.BYPASSES_DTENSOR_SUBCLASSES and isinstance(args[0], LogicalTensor)
        return LogicalTensor.over(args[0]._sharded_values) if is_ours else NotImplemented
    tensor, source = args
    if not isinstance(source, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
    old: Values = tensor._sharded_values
    if isinstance(tensor, LogicalTensor):
        new = values_like(old, source)
        like: Proxy = LogicalTensor.over(new)
    else:
        like = source if isinstance(source, Proxy) else _proxy_of_plain(old, source)
        new = like._sharded_values
    with as_plain_tensors():
        upstream.plain_data.__set__(tensor, like)
    tensor._sharded_values = new
    if new is not old and (weight := vars(tensor).get(WEIGHT)) is not None:
        weight.on_new_values()
    return None


def _proxy_of_plain(model: Values, plain: Tensor) -> Proxy:
    whole = plain.detach().contiguous()
    return LogicalTensor.over(
        Values(model.access, Sharding.whole(model.access.mesh, whole.shape), whole)
    )


@RULES.add(GRADIENT_ATTRIBUTE)
def set_gradient(func: Any, args: Arguments, kwargs: Options) -> Any:
    """The rule for `.grad`. The gradient of a parameter is sharded as the parameter is."""
    if func.__name__ != "__set__" or not isinstance(args[1], Tensor):
        return NotImplemented
    tensor, grad = args
    with as_plain_tensors():
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not (is_parameter and isinstance(tensor, LogicalTensor) and grad.shape == tensor.shape):
            return NotImplemented
        values = values_like(tensor._sharded_values, grad)
        is_same = isinstance(grad, LogicalTensor) and values is grad._sharded_values
        return func(tensor, grad if is_same else LogicalTensor.over(values))
