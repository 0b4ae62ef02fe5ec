"""What an operation on a proxy does, below autograd.

By default it runs on the gathered tensors, and what it writes goes back to the shards. The
lists here name the operations that give the same result on the shards alone.
"""

import contextlib
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.tensors.replicas import checksum
from lightning_sharded.tensors.upstream import tree_leaves, tree_map_only
from lightning_sharded.tensors.whole import quantized, upstream
from lightning_sharded.tensors.whole.access import ShardAccess, Values
from lightning_sharded.tensors.whole.parts import Recipe
from lightning_sharded.tensors.whole.proxies import (
    LogicalTensor,
    LogicalView,
    Proxy,
    values_of,
)
from lightning_sharded.tensors.whole.writes import (
    Combine,
    compare_operands,
    constants_in,
    first_ranks,
    is_ranks_own,
    mean_over_batches,
)

Arguments = tuple[Any, ...]
Options = dict[str, Any]

# Each element of the result depends only on the same element of each operand.
ELEMENTWISE_OPERATIONS = frozenset(
    "abs add addcdiv addcmul clamp clamp_max clamp_min clone copy div eq exp fill ge gt isinf "
    "isnan le lerp log lt masked_fill maximum minimum mul nan_to_num ne neg pow reciprocal rsqrt "
    "rsub sgn sigmoid sign sqrt sub tanh where zero".split()
)
UNDECLARED_VIEWS = ("aten::unsafe_split", "aten::unsafe_split_with_sizes")
ALIASES = ("aten::detach", "aten::alias")
# A new tensor's writes are replayed to read it. After so many, it becomes whole instead.
LONGEST_RECIPE = 16


def dispatch(operation: Any, args: Arguments, kwargs: Options) -> Any:
    """Run an ATen operation of which at least one argument is a proxy, and return its result."""
    name = upstream.name_of(operation)
    if name in ALIASES and isinstance(args[0], LogicalTensor):
        with torch.inference_mode(args[0].is_inference()):
            return LogicalTensor.over(args[0]._sharded_values)
    if (result := _elementwise_in_a_step(operation, name, args, kwargs)) is not None:
        return result
    # Under inference mode, autograd has not taken composite operations apart.
    if torch.is_inference_mode_enabled():
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
    if (operation.is_view or name in UNDECLARED_VIEWS) and isinstance(args[0], Proxy):
        return _view(operation, args, kwargs)
    if torch.Tag.inplace_view in operation.tags:
        return _change_shape(operation, args, kwargs)
    proxy = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, Proxy))
    access = proxy._sharded_values.access
    if name in quantized.STEPS and quantized.step_on_shards(operation, args, kwargs):
        return None
    written = tree_leaves(upstream.written_arguments(operation, args, kwargs))
    targets = [values for tensor in written if (values := values_of(tensor)) is not None]
    if targets and not access.in_spmd_region:
        return _write(access, operation, targets, args, kwargs)
    return _run(access, operation, args, kwargs)


def _elementwise_in_a_step(operation: Any, name: str, args: Arguments, kwargs: Options) -> Any:
    """A short cut for nearly all that an optimizer does. It returns None for any other call."""
    first = args[0] if args else None
    if not isinstance(first, LogicalTensor):
        return None
    values = first._sharded_values
    access = values.access
    if not access.in_spmd_region or access.mirrors.active or values.is_whole:
        return None
    if upstream.base_name(operation) not in ELEMENTWISE_OPERATIONS:
        return None
    if any(isinstance(option, Tensor) for option in kwargs.values()):
        return None
    parts: list[Any] = []
    for arg in args:
        if isinstance(arg, LogicalTensor):
            own = arg._sharded_values
            if own.sharding != values.sharding or own.local.device != values.local.device:
                return None
            parts.append(own.local)
        elif isinstance(arg, int | float) or _is_scalar_for(values.local, arg):
            parts.append(arg)
        else:
            return None
    if not name.endswith("_"):
        return first.with_shard(operation(*parts, **kwargs).contiguous())
    with access.writing([values]):
        operation(*parts, **kwargs)
    return first


def _is_scalar_for(local: Tensor, arg: Any) -> bool:
    """Whether it is a plain tensor of one number, as a count of steps is, that `local` can use."""
    return type(arg) is Tensor and not arg.ndim and (arg.is_cpu or arg.device == local.device)


def _run(
    access: ShardAccess,
    operation: Any,
    args: Arguments,
    kwargs: Options,
    combine: Combine | None = None,
) -> Any:
    """With `combine`, the ranks' operands differ."""
    base = upstream.base_name(operation)
    written = tree_leaves(upstream.written_arguments(operation, args, kwargs))
    if upstream.is_fused_optimizer(base) or upstream.foreach_base(base) in ELEMENTWISE_OPERATIONS:
        if combine is None and (rows := _local_rows(access, written, args, kwargs)) is not None:
            return _for_each(access, operation, rows, written, args, kwargs)
        return _one_by_one(access, operation, args, kwargs, combine)
    if base in ELEMENTWISE_OPERATIONS and combine is None:
        if (model := _local_model(access, written, args, kwargs)) is not None:
            return _on_shards(access, operation, model, bool(written), args, kwargs)
    if upstream.name_of(operation) == "aten::linalg_vector_norm" and _is_plain_norm(
        *args, **kwargs
    ):
        tensor, order = args[0], args[1] if len(args) > 1 else 2
        norm = access.norm(tensor._sharded_values, float(order))
        return norm.to(tensor.device, kwargs.get("dtype") or tensor.dtype)
    return _on_whole(access, operation, args, kwargs, combine)


def _write(
    access: ShardAccess, operation: Any, targets: list[Values], args: Arguments, kwargs: Options
) -> Any:
    """`writes.py` has the rules."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    base = upstream.base_name(operation)
    keeps_recipes = base in ELEMENTWISE_OPERATIONS and not any(map(is_ranks_own, tensors))
    for values in (values for values in targets if values.key is None):
        recipe = access.recipe_of(values)
        if recipe is not None and recipe.is_valid:
            if not keeps_recipes or len(recipe.history) > LONGEST_RECIPE:
                access.make_own(values)
    common = [v for v in targets if v.key is not None or (v.is_shared and v.recipe is None)]
    if not common:
        return _run(access, operation, args, kwargs)
    if all(values.is_shared for values in common):  # as when gradients are clipped
        args, kwargs, tensors = _with_shared_scalars(access, args, kwargs, tensors)
    combine = compare_operands(access, tensors, [str(operation), *constants_in((args, kwargs))])
    if combine is None and torch.Tag.nondeterministic_seeded in operation.tags:
        combine = partial(first_ranks, access)
    elif combine is not None:
        for values in (values for values in common if not values.is_shared):
            access.make_own(values)
    shardings = {
        tensor._sharded_values.sharding for tensor in tensors if isinstance(tensor, LogicalTensor)
    }
    reads_nothing = combine is None and base in ELEMENTWISE_OPERATIONS and len(shardings) == 1
    reads_nothing &= not any(isinstance(tensor, LogicalView) for tensor in tensors)
    with access.after_barrier() if reads_nothing else contextlib.nullcontext():
        return _run(access, operation, args, kwargs, combine)


def _with_shared_scalars(
    access: ShardAccess, args: Arguments, kwargs: Options, tensors: list[Tensor]
) -> tuple[Arguments, Options, list[Tensor]]:
    """Comparing scalars on the device would wait for it, and taking their mean does not."""
    on_device = [t for t in tensors if type(t) is Tensor and not t.is_cpu and not t.ndim]
    means = {id(t): mean_over_batches(access, t) for t in on_device if t.is_floating_point()}
    args, kwargs = tree_map_only(Tensor, lambda t: means.get(id(t), t), (args, kwargs))
    return args, kwargs, [tensor for tensor in tensors if id(tensor) not in means]


def _view(operation: Any, args: Arguments, kwargs: Options) -> Any:
    proxy: Proxy = args[0]
    values = proxy._sharded_values
    like = proxy.view_of(values.sharding.template(values.local.dtype))
    others = tree_map_only(Proxy, Proxy._read, args[1:])
    views = operation(like, *others, **kwargs)
    with torch.inference_mode(proxy.is_inference()):
        return tree_map_only(Tensor, lambda view: LogicalView.over(values, view), views)


def _change_shape(operation: Any, args: Arguments, kwargs: Options) -> Tensor:
    target, others = args[0], tree_map_only(Proxy, lambda proxy: proxy.in_memory(), args[1:])
    if not isinstance(target, Proxy):  # as in `plain.set_(weight)`
        return operation(target, *others, **kwargs)
    changed = operation(target._read().detach().clone(), *others, **kwargs)
    if changed.shape != target.shape or not torch.equal(changed, target._read()):
        raise RuntimeError(
            f"{operation.__name__.partition('.')[0]} would change the shape of a sharded tensor in "
            "place. Assign the result instead, as in `weight.data = weight.data.t()`."
        )
    return target


def _is_plain_norm(
    tensor: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> bool:
    """Whether it is a norm of all the elements, which a sum over the shards gives."""
    over_all = not dim or sorted(d % max(tensor.ndim, 1) for d in dim) == [*range(tensor.ndim)]
    is_real = isinstance(tensor, LogicalTensor) and tensor.is_floating_point()
    has_elements = is_real and tensor.numel() > 0 and not tensor._sharded_values.is_whole  # type: ignore[attr-defined]
    return has_elements and over_all and not keepdim and order > 0 and "out" not in options


def _local_model(
    access: ShardAccess, written: list[Any], args: Arguments, kwargs: Options
) -> LogicalTensor | None:
    """The tensor whose shards an elementwise operation can run on."""
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    # Elsewhere a new result is a plain tensor, which code on one rank can use at no further cost.
    candidates = written or (tensors if access.in_spmd_region else [])
    model = next((t for t in candidates if isinstance(t, LogicalTensor)), None)
    if model is None or model._sharded_values.is_whole:
        return None
    for tensor in tensors:
        sizes = zip(reversed(tensor.shape), reversed(model.shape), strict=False)
        broadcasts = tensor.ndim <= model.ndim and all(own in (1, size) for own, size in sizes)
        if not broadcasts or tensor.layout != torch.strided:
            return None
    operands = [tensor for tensor in tensors if tensor is not kwargs.get("out")]
    if "out" in kwargs and torch.broadcast_shapes(*(t.shape for t in operands)) != model.shape:
        return None
    return model


def _on_shards(
    access: ShardAccess,
    operation: Any,
    model: LogicalTensor,
    writes: bool,
    args: Arguments,
    kwargs: Options,
) -> Tensor:
    values = model._sharded_values
    recipe = _recipe_after(operation, model, args, kwargs) if writes else None
    own_args, own_kwargs = _own_parts(model, (args, kwargs))
    if not writes:
        return model.with_shard(operation(*own_args(), **own_kwargs()).contiguous())
    if recipe is not None:
        access.forget_latest()
        operation(*own_args(), **own_kwargs())
        values.recipe = recipe
        return model
    with access.writing([values]):
        operation(*own_args(), **own_kwargs())
    return model


def _local_rows(
    access: ShardAccess, written: list[Any], args: Arguments, kwargs: Options
) -> list[tuple[Tensor, ...]] | None:
    """The rows of operands of an operation on lists, if each row is sharded alike."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    rows = list(zip(*lists, strict=False))
    others = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    is_local = (
        bool(written or access.in_spmd_region)
        and len({len(each) for each in lists}) == 1
        and all(_are_alike(row) for row in rows)
        and all(type(other) is Tensor for other in others)  # These are scalars.
    )
    proxies = [tensor for row in rows for tensor in row if isinstance(tensor, Proxy)]
    is_offloaded = any(proxy._sharded_values.is_offloaded for proxy in proxies)
    return rows if is_local and not (is_offloaded and any(other.ndim for other in others)) else None


def _for_each(
    access: ShardAccess,
    operation: Any,
    rows: list[tuple[Tensor, ...]],
    written: list[Any],
    args: Arguments,
    kwargs: Options,
) -> Any:
    """With one barrier for the whole list."""
    proxies = [tensor for row in rows for tensor in row if isinstance(tensor, Proxy)]
    is_offloaded = any(proxy._sharded_values.is_offloaded for proxy in proxies)
    access.mirrors.absorb(proxy._sharded_values for proxy in proxies)

    def run() -> Any:
        own = tree_map_only(LogicalTensor, lambda tensor: tensor._sharded_values.local, args)
        return _by_device(operation, own, kwargs) if is_offloaded else operation(*own, **kwargs)

    if written:
        with access.writing([t._sharded_values for t in written if isinstance(t, Proxy)]):
            return run()
    models = [next((t for t in row if isinstance(t, LogicalTensor)), None) for row in rows]
    return [
        local if model is None else model.with_shard(local)
        for model, local in zip(models, run(), strict=True)
    ]


def _by_device(operation: Any, args: Arguments, kwargs: Options) -> list[Tensor] | None:
    """Run a list's operation once for each device of its shards, with the scalars moved there."""
    results: dict[int, Tensor] = {}
    for device in dict.fromkeys(tensor.device for tensor in args[0]):
        rows = [row for row, tensor in enumerate(args[0]) if tensor.device == device]
        own = tree_map_only(
            Tensor, partial(Tensor.to, device=device), (_rows_of(args, rows), kwargs)
        )
        results.update(zip(rows, operation(*own[0], **own[1]) or (), strict=False))
    return [results[row] for row in sorted(results)] or None


def _rows_of(args: Arguments, rows: list[int]) -> Arguments:
    return tuple(
        [arg[row] for row in rows] if isinstance(arg, list) and arg else arg for arg in args
    )


def _are_alike(row: Sequence[Tensor]) -> bool:
    if not any(isinstance(tensor, Proxy | DTensor) for tensor in row):
        return True
    shardings, devices = set(), set()
    for tensor in row:
        if isinstance(tensor, LogicalTensor):
            shardings.add(tensor._sharded_values.sharding)
            devices.add(tensor._sharded_values.local.device)
        elif type(tensor) is not Tensor or tensor.ndim:
            return False
    return len(shardings) == len(devices) == 1


def _one_by_one(
    access: ShardAccess, operation: Any, args: Arguments, kwargs: Options, combine: Combine | None
) -> Any:
    """So that no more than one row of a list is whole at a time."""
    count = len(args[0]) if isinstance(args[0], list) else 0
    lengths = {len(arg) for arg in args if isinstance(arg, list) and arg}
    has_scalars_in_a_tensor = any(isinstance(arg, Tensor) and arg.ndim for arg in args)
    if lengths != {count} or has_scalars_in_a_tensor:
        return _on_whole(access, operation, args, kwargs, combine)
    results: list[Any] = []
    for index in range(count):
        results += _on_whole(access, operation, _rows_of(args, [index]), kwargs, combine) or []
    return None if upstream.written_arguments(operation, args, kwargs) else results


def _own_parts(model: LogicalTensor, arguments: tuple[Arguments, Options]) -> Any:
    """Two functions, for this rank's parts of the positional and of the keyword arguments.

    What must be read is read now. Shards are looked up late, since a barrier may move them.
    """
    values = model._sharded_values
    access, sharding, device = values.access, values.sharding, values.local.device
    parts: dict[int, Tensor] = {}
    for tensor in tree_leaves(arguments):
        if not isinstance(tensor, Tensor) or id(tensor) in parts:
            continue
        if isinstance(tensor, LogicalTensor) and tensor._sharded_values.sharding == sharding:
            operand = tensor._sharded_values
            if operand is values or not access.mirrors.is_ahead(operand):
                continue
        whole = _plain(tensor)
        part = sharding.share_of(whole.expand(sharding.shape)) if whole.ndim else whole
        parts[id(tensor)] = part if part.is_cpu and not part.ndim else part.to(device)

    def own(tensor: Tensor) -> Tensor:
        if id(tensor) in parts:
            return parts[id(tensor)]
        operand: Values = tensor._sharded_values  # type: ignore[attr-defined]
        if operand.sharding != values.sharding:  # The barrier found that only some ranks hold it.
            return values.sharding.share_of(operand.local).to(device)
        return operand.local.to(device)

    return [lambda each=each: tree_map_only(Tensor, own, each) for each in arguments]


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Proxy):
        return tensor._read()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _recipe_after(
    operation: Any, target: LogicalTensor, args: Arguments, kwargs: Options
) -> Recipe | None:
    """For a write to a new tensor, which needs no barrier: perhaps no other rank has made it."""
    values = target._sharded_values
    earlier = values.access.recipe_of(values) if values.key is None else None
    if earlier is None:
        return None
    makers, sources = {}, earlier.sources
    step: list[object] = [str(operation), constants_in((args, kwargs))]
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, LogicalTensor) and _is_in_shards(tensor._sharded_values):
            if (own := values.access.recipe_of(tensor._sharded_values)) is None:
                return None
            makers[id(tensor)], sources = own.make, sources + own.sources
            step.append("itself" if tensor._sharded_values is values else own.history)
        elif isinstance(tensor, Tensor):  # a view of a sharded tensor, or a whole weight
            makers[id(tensor)] = (whole := _plain(tensor).clone()).clone
            step.append(checksum(whole))
    slots = tree_map_only(Tensor, lambda tensor: _Slot(id(tensor)), (args, kwargs))
    target_id = id(target)

    def make() -> Tensor:
        wholes = {key: maker() for key, maker in makers.items()}
        wholes[target_id] = wholes[target_id].clone()
        plain_args, plain_kwargs = tree_map_only(_Slot, lambda slot: wholes[slot], slots)
        operation(*plain_args, **plain_kwargs)
        return wholes[target_id]

    return Recipe(
        make, tuple(dict.fromkeys(sources)), (*earlier.history, zlib.crc32(repr(step).encode()))
    )


def _is_in_shards(values: Values) -> bool:
    return not (values.is_whole or values.access.mirrors.is_ahead(values))


class _Slot(int):
    """Marks a tensor's place among arguments, without keeping the tensor alive."""


def _on_whole(
    access: ShardAccess, operation: Any, args: Arguments, kwargs: Options, combine: Combine | None
) -> Any:
    targets = tree_leaves(upstream.written_arguments(operation, args, kwargs))
    written = list(dict.fromkeys(t._sharded_values for t in targets if isinstance(t, Proxy)))
    wholes: dict[Values, Tensor] = {}
    given: dict[int, Tensor] = {}  # by the id of the plain tensor that replaces each proxy

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Proxy):
            return _plain(tensor)
        values = tensor._sharded_values
        if values not in wholes:
            wholes[values] = _gathered(values, written)
        view = tensor.view_of(wholes[values])
        given[id(view)] = tensor
        return view

    plain_args, plain_kwargs = tree_map_only(Tensor, whole, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs)
    if operation.namespace == "c10d":
        upstream.wait_for_collective(result)
    for values in written:
        is_common = values.is_shared or values.key is not None
        _write_back(values, combine(wholes[values]) if combine and is_common else wholes[values])

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in given and given[id(tensor)]._sharded_values in written:  # type: ignore[attr-defined]
            return given[id(tensor)]
        borrowed = any(upstream.shares_storage(tensor, whole) for whole in wholes.values())
        return tensor.clone() if borrowed else tensor

    return tree_map_only(Tensor, returned, result)


def _gathered(values: Values, written: list[Values]) -> Tensor:
    access = values.access
    whole = access.whole(values)
    if values not in written:
        return whole
    access.mirrors.absorb([values])
    return whole.clone()


def _write_back(values: Values, whole: Tensor) -> None:
    access = values.access
    if whole.shape != values.sharding.shape:
        raise RuntimeError(f"A sharded tensor cannot be resized to {tuple(whole.shape)} by `out=`.")
    if values.key is None and access.recipe_of(values) is not None:
        values.become_whole(whole)
        access.forget_latest()
        return
    with access.writing([values]):
        values.sharding.fill(values.local, whole)
    access.remember(values, whole)
