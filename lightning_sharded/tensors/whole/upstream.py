"""The private names of torch that proxies need. Each has a test."""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.tensors.upstream import refusing_pointers

T = TypeVar("T", bound=Tensor)

# torch uses this dispatch key in its C++ tests alone. Only our proxies and activations carry it.
_PROXY_KEY = "TESTING_ONLY_GenericWrapper"
ASSIGNMENT_KEYS = _PROXY_KEYS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(_PROXY_KEY))  # type: ignore[arg-type]

# torch 2.11 runs DTensor's own dispatch for any subclass of it. There, proxies carry a second key,
# which is just above Python's and which that release does not use.
BYPASSES_DTENSOR_SUBCLASSES = torch.__version__ < "2.12"  # compares as a version
_EARLY_KEY = "Fake"
if BYPASSES_DTENSOR_SUBCLASSES:
    _PROXY_KEYS = _PROXY_KEYS.add(torch._C._parse_dispatch_key(_EARLY_KEY))  # type: ignore[arg-type]
_with_early_kernel: set[str] = set()
_libraries: list[torch.library.Library] = []

plain_data: Any = torch._C.TensorBase.data
"""The property itself, past any override."""


def new_proxy(cls: type[T], like: Tensor, device: torch.device, keys: Any = None) -> T:
    """Return a tensor with no storage, and the shape, strides, dtype and lazy flags of `like`."""
    proxy = Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=device,
        _extra_dispatch_keys=_PROXY_KEYS if keys is None else keys,
    )
    copy_lazy_flags(like, proxy)
    return refusing_pointers(proxy)


def copy_lazy_flags(source: Tensor, target: Tensor) -> None:
    """Copy the flags that `conj()` and `imag` set on a view in place of changing its values."""
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)


@cache
def before_data_is_assigned(callback: Callable[[Tensor, Tensor], None]) -> None:
    """Call `callback(x, y)` as `x.data = y` starts, if either is a proxy.

    That assignment takes the storage of `y` without asking its class. All it runs through the
    dispatcher is a check of the two types, so we give that check a kernel for the proxies' key.
    """

    def check_types(target: Tensor, source: Tensor) -> bool:
        fits = target.layout == source.layout and target.is_quantized == source.is_quantized
        callback(target, source)
        return fits

    every_operation, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    every_operation.fallback(torch.library.fallthrough_kernel, _PROXY_KEY)
    aten.impl("_has_compatible_shallow_copy_type", check_types, _PROXY_KEY)
    _libraries.extend((every_operation, aten))  # A registration ends with its library.


def dispatch_proxies_with(dispatch: Callable[[Any, Any, Any, Any], Any]) -> None:
    """Have the proxies' `__torch_dispatch__` called, where torch would pass over it.

    That release takes no fallback in Python, so each operation that exists by now gets a kernel.
    """

    def kernel(name: str, *args: Any, **kwargs: Any) -> Any:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        operation = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        return dispatch(operation, (), args, kwargs)

    if BYPASSES_DTENSOR_SUBCLASSES:
        new = sorted(set(torch._C._dispatch_get_all_op_names()) - _with_early_kernel)
        for namespace, names in groupby(new, lambda name: name.partition("::")[0]):
            _libraries.append(torch.library.Library(namespace, "IMPL"))
            for name in names:
                _libraries[-1].impl(name, partial(kernel, name), _EARLY_KEY)
        _with_early_kernel.update(new)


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


def base_name(operation: Any) -> str:
    """Return the name that an ATen operation shares with its form in place, such as "add"."""
    return name_of(operation).removeprefix("aten::").removesuffix("_")


def named_arguments(
    operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of the operation by name."""
    names = (argument.name for argument in operation._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def written_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operation writes to."""
    schema = operation._schema
    given = named_arguments(operation, args, kwargs)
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
