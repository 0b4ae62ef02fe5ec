"""The private names of torch that a `Gate` needs. Each has a test."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

COLLECTIVES = (
    "allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ barrier allgather_ "
    "_allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ reduce_scatter_ "
    "_reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_"
).split()


def before_each_collective(action: Callable[[dist.ProcessGroup, Any], None]) -> Callable[[], None]:
    """Call `action(group, arguments)` before each, in any thread and also in compiled code.

    Returns:
        A function that undoes this.
    """
    library: Any = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES:
        operator = getattr(torch.ops.c10d, name).default
        library.impl(name, partial(_after, action, operator), "BackendSelect", with_keyset=True)
    undo: Callable[[], None] = library._destroy
    return undo


def _after(action: Any, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    group = next(value for value in args if isinstance(value, torch.ScriptObject))
    action(dist.ProcessGroup.unbox(group), args)
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def connect_to_store() -> dist.Store:
    """Return a new connection to the store through which the ranks have met."""
    store: Any = dist.distributed_c10d._get_default_store()
    connection: dist.Store = store.clone()
    return connection
