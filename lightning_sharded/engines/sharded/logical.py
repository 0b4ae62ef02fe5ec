"""A DTensor that the user's code can treat as the whole tensor it stands for."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_sharded.engines.sharded.views import Views
from lightning_sharded.shards import (
    cut_of,
    fill_from_whole,
    pieces_of,
    placed_like,
    sharding_groups,
    take_share,
)
from lightning_sharded.upstream import (
    as_plain_tensors,
    is_view,
    local_of,
    set_local,
    tree_leaves,
    tree_map_only,
)

_METADATA = frozenset(
    "size dim ndimension numel nelement stride element_size is_contiguous is_floating_point "
    "is_complex is_signed is_pinned is_shared is_inference is_conj is_neg get_device data_ptr "
    "storage_offset requires_grad_ retain_grad register_hook _is_view "
    "register_post_accumulate_grad_hook _has_compatible_shallow_copy_type __hash__ __len__ "
    "__dir__".split()
)
_DATA_ALIASES = "_sharded2d_data_aliases"
_VALUE_PROPERTIES = frozenset(("T", "mT", "H", "mH", "real", "imag"))
_SAME_SHARDS = frozenset(
    "to cpu cuda float double half bfloat16 clone contiguous zeros_like ones_like empty_like "
    "full_like".split()
)
_ELEMENTWISE_WRITES = frozenset(
    "copy_ zero_ fill_ add_ sub_ mul_ div_ lerp_ clamp_ clamp_min_ clamp_max_ clip_ addcmul_ "
    "addcdiv_ neg_ abs_ nan_to_num_ masked_fill_ __iadd__ __isub__ __imul__ __itruediv__".split()
)
_OTHER_WRITES = frozenset(("__setitem__", "__ipow__", "__imod__", "__ifloordiv__"))


class Keeper(Protocol):
    """The engine's side of a LogicalTensor."""

    views: Views

    def read(self, tensor: "LogicalTensor") -> Tensor:
        """The whole tensor, with a way back for gradients if it is a parameter. A collective."""

    def leaf_of(self, tensor: "LogicalTensor") -> Tensor:
        """What stands for this parameter in autograd's graph."""

    def whole_gradient(self, tensor: "LogicalTensor", grad: Tensor) -> Tensor:
        """From the gradient of `leaf_of(tensor)`."""

    def before_collective(self, tensor: DTensor) -> None: ...

    def expose_shard(self, tensor: "LogicalTensor") -> None:
        """The user's code gets this rank's storage, and may write to it without a trace."""


class LogicalTensor(DTensor):
    """What parameters, gradients and optimizer state are at rest.

    Copies and elementwise writes stay on the shards. Any other use gathers the whole tensor, so
    that `F.linear(x, self.embedding.weight)` or a weight penalty gives what one device gives.
    """

    __slots__ = ()
    keeper: Keeper
    weight_index: int | None  # set for a parameter and for what aliases it

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with as_plain_tensors():
            return _dispatch(func, args, kwargs or {})

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        with as_plain_tensors():
            return self.keeper.read(self)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        self.keeper.expose_shard(self)
        return super().to_local(grad_placements=grad_placements)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse_raw_bytes()


def _refuse_raw_bytes() -> NoReturn:
    raise TypeError(
        "A sharded tensor cannot be pickled or written out, since this rank holds only a part of "
        "it. Use trainer.save_checkpoint and `lightning-sharded export`, or call full_tensor() "
        "on all ranks."
    )


def make_logical(tensor: Tensor, keeper: Keeper, weight_index: int | None = None) -> LogicalTensor:
    tensor.__class__ = LogicalTensor
    assert isinstance(tensor, LogicalTensor)
    tensor.keeper, tensor.weight_index = keeper, weight_index
    return tensor


def logical_like(reference: Tensor, placed: Tensor) -> Tensor:
    return (
        make_logical(placed, reference.keeper) if isinstance(reference, LogicalTensor) else placed
    )


def _dispatch(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.__name__
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    if name in ("__get__", "__set__", "__delete__"):
        return _property(func, args)
    if name in _METADATA:
        return func(*args, **kwargs)
    keeper = first.keeper if isinstance(first, LogicalTensor) else _keeper_of(args, kwargs)
    keeper.views.carry_back()
    if name in ("untyped_storage", "storage"):
        _refuse_raw_bytes()
    if func in (torch.autograd.backward, torch.autograd.grad):
        return _differentiate(func, args, kwargs)
    if name == "detach":
        return _alias(func(*args), args[0])
    if name.startswith("new") or (name in ("to", "type_as") and not isinstance(first, DTensor)):
        return func(*tree_map_only(DTensor, local_of, args), **kwargs)
    if "out" in kwargs or name in _ELEMENTWISE_WRITES or name in _OTHER_WRITES or _in_place(name):
        targets = tree_leaves(kwargs.get("out", first))
        if targets and all(isinstance(target, DTensor) for target in targets):
            return _write(func, targets, args, kwargs)
    elif isinstance(first, LogicalTensor):
        differentiable = torch.is_grad_enabled() and first.requires_grad
        if name in _SAME_SHARDS and (name.endswith("_like") or not differentiable):
            local = func(local_of(first), *tree_map_only(DTensor, local_of, args[1:]), **kwargs)
            if local is local_of(first):
                return first
            moved = _alias(placed_like(first, local), first)
            return make_logical(moved, keeper)
        if "norm" in name and not differentiable and (order := _plain_norm(func, args, kwargs)):
            return _norm(first, order)
    copies: list[tuple[Tensor, Tensor]] = []

    def read(tensor: DTensor) -> Tensor:
        copies.append((tensor, _read(keeper, tensor)))
        return copies[-1][1]

    args, kwargs = tree_map_only(DTensor, read, (args, kwargs))
    return _watched(func(*args, **kwargs), copies, keeper)


def _differentiate(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaf_args, leaf_kwargs = tree_map_only(
        LogicalTensor, lambda t: t.keeper.leaf_of(t), (args, kwargs)
    )
    grads = func(*leaf_args, **leaf_kwargs)
    return grads and tuple(
        t.keeper.whole_gradient(t, grad)
        if isinstance(t, LogicalTensor) and grad is not None
        else grad
        for t, grad in zip(args[1], grads, strict=True)
    )


def _in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _keeper_of(*arguments: Any) -> Keeper:
    return next(t.keeper for t in tree_leaves(arguments) if isinstance(t, LogicalTensor))


def _read(keeper: Keeper, tensor: DTensor) -> Tensor:
    return keeper.read(tensor) if isinstance(tensor, LogicalTensor) else tensor.full_tensor()


def _watched(result: Any, copies: list[tuple[Tensor, Tensor]], keeper: Keeper) -> Any:
    views = [t for t in tree_leaves(result) if isinstance(t, Tensor) and is_view(t)]
    for sharded, copy in copies:
        if any(view.untyped_storage() is copy.untyped_storage() for view in views):
            keeper.views.watch(sharded, copy)
    return result


def _alias(alias: Tensor, original: LogicalTensor) -> Tensor:
    # Module.to() swaps a parameter's attributes for those of its alias, so none may be missing.
    vars(alias).update(
        {k: v for k, v in vars(original).items() if k not in ("_is_param", _DATA_ALIASES)}
    )
    return make_logical(alias, original.keeper, original.weight_index)


def _property(func: Any, args: tuple[Any, ...]) -> Any:
    tensor, name = args[0], getattr(func.__self__, "__name__", "")
    if func.__name__ == "__get__":
        if name in _VALUE_PROPERTIES:
            whole = tensor.keeper.read(tensor)
            return _watched(func(whole), [(tensor, whole)], tensor.keeper)
        if name == "data":
            alias = _alias(tensor.detach(), tensor)
            vars(tensor).setdefault(_DATA_ALIASES, weakref.WeakValueDictionary())[id(alias)] = alias
            return alias
        value = func(tensor)
        is_gradient = name in ("grad", "_grad") and value is not None
        return logical_like(tensor, value) if is_gradient else value
    if name == "data":
        return _replace_data(tensor, args[1])
    if name == "grad" and type(args[-1]) is Tensor:
        return func(tensor, take_share(tensor, args[-1]))
    return func(*args)


def _replace_data(tensor: LogicalTensor, values: Tensor) -> None:
    """The shard keeps its storage, so what `.data` gave earlier takes a copy of the old values."""
    if (values.shape, values.dtype) != (tensor.shape, tensor.dtype):
        raise TypeError("A sharded tensor cannot change its shape or dtype. Do that in __init__.")
    for alias in list(vars(tensor).pop(_DATA_ALIASES, {}).values()):
        set_local(alias, local_of(alias).clone())
        alias.weight_index = None
    with torch.no_grad():
        _write(Tensor.copy_, [tensor], (tensor, values), {})


def _write(
    func: Callable[..., Any], targets: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    initializes = getattr(func, "__module__", None) == "torch.nn.init"
    tracked = any(t.requires_grad for t in targets) or any(not t.is_leaf for t in tensors)
    if torch.is_grad_enabled() and tracked and not initializes:
        raise RuntimeError("A sharded tensor can be written in place only under torch.no_grad().")
    keeper = _keeper_of(args, kwargs)
    if any(getattr(target, "weight_index", None) is not None for target in targets):
        keeper.views.before_write()
    many = func.__name__.startswith("_foreach_")
    if "out" not in kwargs and func.__name__.removeprefix("_foreach_") in _ELEMENTWISE_WRITES:
        method = getattr(Tensor, func.__name__.removeprefix("_foreach_"))
        for i, target in enumerate(targets):
            own = [arg[i] if many and isinstance(arg, list | tuple) else arg for arg in args[1:]]
            _write_elementwise(method, target, own, kwargs, keeper)
    else:
        with torch.no_grad():
            wholes = {id(t): _read(keeper, t) for t in tensors if isinstance(t, DTensor)}
            args, kwargs = tree_map_only(DTensor, lambda t: wholes[id(t)], (args, kwargs))
            func(*args, **kwargs)
        for target in targets:
            fill_from_whole(target, wholes[id(target)])
    return targets if many else targets[0]


@torch.no_grad()
def _write_elementwise(
    method: Any, target: DTensor, args: list[Any], kwargs: dict[str, Any], keeper: Keeper
) -> None:
    def own_values(operand: Tensor) -> Tensor:
        if isinstance(operand, DTensor):
            if _layout(operand) == _layout(target):
                return local_of(operand).to(local_of(target).device)
            operand = _read(keeper, operand)
        if operand.ndim == 0:
            return operand
        whole = operand if operand.shape == target.shape else operand.expand(target.shape)
        return local_of(take_share(target, whole))

    args, kwargs = tree_map_only(Tensor, own_values, (args, kwargs))
    method(local_of(target), *args, **kwargs)


def _layout(tensor: DTensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.placements, cut_of(tensor)


def _plain_norm(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """The order of a norm over all elements, if that is what this call asks for."""
    if func not in (torch.linalg.vector_norm, torch.norm, Tensor.norm) or len(args) > 2:
        return None
    if any(value not in (None, False) for key, value in kwargs.items() if key not in ("p", "ord")):
        return None
    order = args[1] if len(args) == 2 else kwargs.get("p", kwargs.get("ord", 2))
    order = 2 if order == "fro" else order
    return float(order) if isinstance(order, int | float) and order > 0 else None


def _norm(tensor: LogicalTensor, order: float) -> Tensor:
    """Spares `clip_grad_norm_` and gradient logging from gathering every gradient."""
    device, infinite = tensor.device_mesh.device_type, math.isinf(order)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for piece in pieces_of(tensor):
        own = torch.linalg.vector_norm(piece.values.double(), order).to(device)
        total = total.maximum(own) if infinite else total + own**order
    if groups := sharding_groups(tensor):
        tensor.keeper.before_collective(tensor)
    for group in groups:
        dist.all_reduce(total, dist.ReduceOp.MAX if infinite else dist.ReduceOp.SUM, group)
    return (total if infinite else total ** (1 / order)).to(tensor.device, tensor.dtype)
