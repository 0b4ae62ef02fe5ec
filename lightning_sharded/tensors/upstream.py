"""The private names of torch's tensors and autograd that we use. Each has a test."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["DTensorSpec", "tree_leaves", "tree_map", "tree_map_only"]

VERSION_ATTRIBUTE = "_version"
GRADIENT_ATTRIBUTE = "_grad"
# What `x.data = y` and `register_hook` ask of a tensor, neither of which needs its values.
ASKED_BY_AUTOGRAD = ("_has_compatible_shallow_copy_type", "_backward_hooks")

C = TypeVar("C")
T = TypeVar("T", bound=Tensor)

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` runs."""

without_torch_functions = torch._C.DisableTorchFunction
"""A context in which no `TorchFunctionMode` runs either."""

current_backward = torch._C._current_graph_task_id
"""A number for the backward pass that is running, or -1."""


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def called_name(func: Any) -> str:
    """Return the name of what `__torch_function__` got. For an accessor, that of its property."""
    named = func.__self__ if func.__name__ in ("__get__", "__set__") else func
    return getattr(named, "__name__", "")


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reaches_any(output: Tensor, leaves: Iterable[Tensor]) -> bool:
    """Whether a backward pass from `output` would give one of these tensors a gradient."""
    wanted, pending, seen = set(map(id, leaves)), [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in wanted:
                return True
            pending += [following for following, _ in node.next_functions]
    return False


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Have both kinds of gradient hook on `source` fire for `target`, and stay removable."""
    hooks = source._backward_hooks
    if hooks is not None and target._backward_hooks is not hooks:
        target._backward_hooks = hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def version_of(tensor: Tensor) -> int:
    """Return a count of the writes in place to a tensor and its views."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows the tensor as a view of another."""
    return tensor._base is not None


def local_of(tensor: Tensor) -> Tensor:
    """Return this rank's values, outside autograd."""
    # DTensor.to_local costs several times more, and this runs for each parameter in each step.
    if not isinstance(tensor, DTensor):
        return tensor
    # One of ours takes a use of torch's name for a write that may follow.
    return tensor.local_shard() if hasattr(tensor, "local_shard") else tensor._local_tensor


def with_local(reference: DTensor, local: Tensor) -> DTensor:
    """As `DTensor.from_local`, which is ten times slower and moves `local` to the mesh's device."""
    spec = reference._spec
    assert spec.tensor_meta is not None
    if spec.tensor_meta.dtype != local.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """Return the live dict of what `register_hook` took, by handle."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """Return the live dict of what `register_post_accumulate_grad_hook` took, by handle."""
    return tensor._post_accumulate_grad_hooks or {}


def tensor_without_storage(
    cls: type[T],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    keys: Any = None,
) -> T:
    """Return an instance of a tensor class that has a shape and a dtype, but no memory."""
    tensor = Tensor._make_wrapper_subclass(
        cls, shape, dtype=dtype, device=torch.device(device), _extra_dispatch_keys=keys
    )
    return refusing_pointers(tensor)


def refusing_pointers(tensor: T) -> T:
    """Return the tensor, whose `data_ptr()` in C++ now raises where it gave a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_refused_pointer(error: BaseException) -> bool:
    """Whether C++ code has asked for the memory of a tensor that has none."""
    untyped, typed = "Cannot access data pointer of Tensor", "but its data is not allocated yet"
    return isinstance(error, RuntimeError) and (untyped in str(error) or typed in str(error))


def is_in_function_forward() -> bool:
    """Whether the forward of a custom `autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Whether this runs under torch.func's vmap, grad or jvp, or in forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_saved_tensors_hooks() -> bool:
    """Whether something takes the tensors that autograd saves, as a recomputation does."""
    return saved_tensor_hooks() is not None


def saved_tensor_hooks() -> Any:
    """Return the innermost hooks for what autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_users_call() -> bool:
    """Whether the user's code is calling: not under `as_plain_tensors`, nor in the compiler."""
    return not torch.compiler.is_compiling() and torch._C._is_torch_function_enabled()


outside_transforms = temporarily_clear_interpreter_stack


def is_making_a_parameter() -> bool:
    """Whether `nn.Parameter(x)` is calling `x.detach()`, whose result must be of x's own class."""
    frames = islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in frames)


StridedShard = _StridedShard
"""The placement of a dimension that was already split into `split_factor` pieces."""


def dtensor_spec(mesh: DeviceMesh, placements: tuple[Placement, ...], like: Tensor) -> DTensorSpec:
    """Return a DTensor's description, for placements of any class and the shape of `like`."""
    # The constructor takes no subclass of Shard that is unequal to a Shard.
    stock = tuple(Shard(p.dim) if isinstance(p, Shard) else p for p in placements)
    spec = DTensorSpec(mesh, stock, TensorMeta(like.shape, like.stride(), like.dtype))
    spec.placements = placements
    return spec


def as_custom_placement(cls: type[C]) -> type[C]:
    """Decorate a placement class, so that torch calls its `local_span` and its `replicated`."""
    hooks = {"_local_shard_size_and_offset": "local_span", "_to_replicate_tensor": "replicated"}
    for private, own in hooks.items():
        if own in vars(cls):
            setattr(cls, private, vars(cls)[own])
    return cls
