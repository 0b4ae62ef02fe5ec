"""The private names of torch that proxies need. Each has a test."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T", bound=Tensor)

# torch uses this dispatch key in its C++ tests alone. Only our proxies carry it.
_PROXY_KEY = "TESTING_ONLY_GenericWrapper"
_PROXY_KEYS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(_PROXY_KEY))  # type: ignore[arg-type]
_libraries: list[torch.library.Library] = []

plain_data: Any = torch._C.TensorBase.data
"""The property itself, past any override."""


def new_proxy(cls: type[T], like: Tensor, device: torch.device) -> T:
    """Return a tensor with no storage, and the shape, strides, dtype and lazy flags of `like`."""
    proxy = Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=device,
        _extra_dispatch_keys=_PROXY_KEYS,
    )
    copy_lazy_flags(like, proxy)
    return proxy


def copy_lazy_flags(source: Tensor, target: Tensor) -> None:
    """Copy the flags that `conj()` and `imag` set on a view in place of changing its values."""
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)


def before_data_is_assigned(callback: Callable[[Tensor, Tensor], None]) -> None:
    """Call `callback(x, y)` as `x.data = y` starts, if either is a proxy.

    That assignment takes the storage of `y` without asking its class. All it runs through the
    dispatcher is a check of the two types, so we give that check a kernel for the proxies' key.
    """

    def check_types(target: Tensor, source: Tensor) -> bool:
        callback(target, source)
        return target.layout == source.layout and target.is_quantized == source.is_quantized

    every_operation, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    every_operation.fallback(torch.library.fallthrough_kernel, _PROXY_KEY)
    aten.impl("_has_compatible_shallow_copy_type", check_types, _PROXY_KEY)
    _libraries.extend((every_operation, aten))  # A registration ends with its library.


def storage_users(tensor: Tensor) -> int:
    """Return how many tensors share this one's storage, itself included."""
    storage = tensor.untyped_storage()
    tensors = torch._C._storage_Use_Count(storage._cdata) - 1
    # Python's object for the storage counts once, however many hold it.
    return tensors + (sys.getrefcount(storage) > _references_to_unshared_storage())


def _references_to_unshared_storage() -> int:
    tensor = torch.empty(0, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """Whether the two tensors alias one storage."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def name_of(operation: Any) -> str:
    """Return the operation's name, such as "aten::add_"."""
    name: str = operation._schema.name
    return name


def written_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operation writes to."""
    schema = operation._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    # The schemas of collectives and of batch norm do not declare their writes.
    if operation.namespace == "c10d":
        return [value for name, value in given.items() if not name.startswith("input")]
    undeclared = ("running_mean", "running_var") if given.get("training") else ()
    return [
        given.get(argument.name)
        for argument in schema.arguments
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def wait_for_collective(result: Any) -> None:
    """Wait for the work that an operation of the c10d namespace returned."""
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def with_computed_shard(cls: type[T]) -> type[T]:
    """Decorate a DTensor class, so that its properties `_shard` and `_dtensor_spec` serve torch."""
    for private, own in (("_local_tensor", "_shard"), ("_spec", "_dtensor_spec")):
        setattr(cls, private, vars(cls)[own])
    return cls


def is_fused_optimizer(name: str) -> bool:
    """Whether an operation's name, less a last underscore, is that of a fused Adam or SGD step."""
    return name in ("_fused_adam", "_fused_adamw", "_fused_sgd")


def foreach_base(name: str) -> str | None:
    """Return "add" for the operation that adds lists of tensors, or None if it takes no lists."""
    return name.removeprefix("_foreach_") if name.startswith("_foreach_") else None
