"""The private names of torch's core that we use. tests/test_upstream.py checks each."""

import sys
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import islice
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

T = TypeVar("T", bound=Tensor)

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` runs."""

current_backward = torch._C._current_graph_task_id
"""A number for the backward pass that is running, or -1."""


def called_name(func: Any) -> str:
    """Of what `__torch_function__` gets. A property's own name stands for its accessors."""
    named = func.__self__ if func.__name__ in ("__get__", "__set__") else func
    return getattr(named, "__name__", "")


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own dict of parameters. Writing to it skips nn.Module's checks."""
    return module._parameters


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Have the hooks that `source.register_hook` took fire for `target`, and stay removable."""
    hooks = source._backward_hooks
    if hooks is not None and target._backward_hooks is not hooks:
        target._backward_hooks = hooks


def version_of(tensor: Tensor) -> int:
    """A count of the writes in place to a tensor and its views."""
    return tensor._version


def foreach_norm(tensors: list[Tensor], norm_type: float, dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, norm_type, dtype=dtype))


def foreach_scale(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def local_of(tensor: Tensor) -> Tensor:
    """This rank's values, outside autograd."""
    # DTensor.to_local costs several times more, and this runs for each parameter in each step.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local(tensor: DTensor, local: Tensor) -> None:
    tensor._local_tensor = local


def with_local(reference: DTensor, local: Tensor) -> DTensor:
    """As `DTensor.from_local`, which is ten times slower and moves `local` to the mesh's device."""
    spec = reference._spec
    assert spec.tensor_meta is not None
    if spec.tensor_meta.dtype != local.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def rows_of_split_rows(tp: int) -> Placement:
    """The placement that shards rows which a later mesh dimension has already split."""
    return _StridedShard(0, split_factor=tp)


def run_accumulation_hooks(parameter: Tensor) -> None:
    """Those of `register_post_accumulate_grad_hook`, for a gradient that autograd did not set."""
    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
        hook(parameter)


def tensor_without_storage(
    cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> T:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))


def customizes_loading(module: nn.Module) -> bool:
    """Whether user code may rename or reshape what `load_state_dict` is given."""
    for method in (type(module).load_state_dict, type(module)._load_from_state_dict):
        if not method.__module__.startswith(("torch.", "torchmetrics.")):
            return True
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    return any(
        not getattr(hook, "__module__", "").startswith("torch.distributed") for hook in hooks
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def drop_closure_hooks(module: nn.Module) -> None:
    """A copy of a module shares these with the original, and so would write to the user's lists."""
    for key, hook in list(module._forward_hooks.items()):
        if isinstance(hook, FunctionType):
            del module._forward_hooks[key]


def undo_compile(module: nn.Module) -> bool:
    """Make a module that torch.compile wrapped run eagerly. Returns whether it was one."""
    wrapped, in_place = "_orig_mod" in module._modules, module._compiled_call_impl is not None
    if wrapped:
        vars(module)["forward"] = module.get_submodule("_orig_mod").__call__
    if in_place:
        module._compiled_call_impl = None
    return wrapped or in_place


def gloo_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """A group that torch.distributed keeps no record of, so that threads can be its ranks."""
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=30))
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    return group


def is_transforming() -> bool:
    """Whether this runs under torch.func's vmap, grad or jvp."""
    return torch._C._are_functorch_transforms_active()


outside_transforms = temporarily_clear_interpreter_stack


def is_making_a_parameter() -> bool:
    """Whether `nn.Parameter(x)` is calling `x.detach()`, whose result must be of x's own class."""
    frames = islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in frames)
