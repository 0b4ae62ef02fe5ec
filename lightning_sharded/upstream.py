"""The private names of torch's core that we use. tests/test_upstream.py checks each."""

import contextlib
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

T = TypeVar("T", bound=Tensor)
_TRACED = (FakeTensor, FunctionalTensor)
_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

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


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dict of children."""
    return module._modules


@contextlib.contextmanager
def around_update(optimizer: Optimizer, before: Any, after: Any) -> Iterator[bool]:
    """Put two step hooks inside all of the user's. Gives False if the optimizer runs no hooks."""
    is_hooked = getattr(type(optimizer).step, "hooked", False)
    if not (is_hooked and "_optimizer_step_post_hooks" in vars(optimizer)):
        yield False
        return
    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after) as last:
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(last.id, last=False)
        yield True


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Have both kinds of gradient hook on `source` fire for `target`, and stay removable."""
    hooks = source._backward_hooks
    if hooks is not None and target._backward_hooks is not hooks:
        target._backward_hooks = hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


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


def with_local(reference: DTensor, local: Tensor) -> DTensor:
    """As `DTensor.from_local`, which is ten times slower and moves `local` to the mesh's device."""
    spec = reference._spec
    assert spec.tensor_meta is not None
    if spec.tensor_meta.dtype != local.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live dict of what `register_hook` took, by handle."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """The same for `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


def collectives_started(group: dist.ProcessGroup) -> int:
    """How many this rank has started on the group. gloo also counts sends and receives."""
    count: int = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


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


def call_hooks(module: nn.Module) -> list[Any]:
    """The module's own hooks that see its inputs, its outputs or their gradients."""
    if not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return []
    return [hook for name in _HOOK_DICTS for hook in vars(module)[name].values()]


def global_call_hooks() -> list[Any]:
    """The same, for all modules."""
    every = vars(nn.modules.module)
    return [hook for name in _HOOK_DICTS for hook in every[f"_global{name}"].values()]


def state_without_hooks(module: nn.Module, keeps: Callable[[Any], bool]) -> dict[str, Any]:
    """The module's attributes, with no call hooks but the pre-hooks that it `keeps`."""
    # A LightningModule leaves its Trainer out of its state, and a parametrized one gives none.
    state = vars(module) if is_parametrized(module) else module.__getstate__()
    kept = {key: hook for key, hook in module._forward_pre_hooks.items() if keeps(hook)}
    emptied = {name: OrderedDict[int, Any]() for name in _HOOK_DICTS}
    return state | emptied | {"_forward_pre_hooks": OrderedDict(kept), "_compiled_call_impl": None}


def skip_global_hooks(module: nn.Module) -> None:
    """From now on, a call runs the module's own pre-hooks and its forward alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for hook in module._forward_pre_hooks.values():
            hook(module, args)
        return module.forward(*args, **kwargs)

    module._compiled_call_impl = call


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


def is_traced(tensor: Tensor) -> bool:
    """Whether it is one of the compiler's tensors, which have no values."""
    return isinstance(tensor, _TRACED)


def traced_all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A sum that the compiler can lower. It translates torch.distributed's only in Python code."""
    collectives = torch.ops._c10d_functional
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))
    return total


def traced_all_gather(part: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    collectives = torch.ops._c10d_functional
    stacked = collectives.all_gather_into_tensor(part[None], group.size(), group.group_name)
    return list(collectives.wait_tensor(stacked).unbind())


def default_compiler(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """What `torch.compile` uses if it is given no backend."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the Python part that only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_in_function_forward() -> bool:
    """Whether the forward of a custom `autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transforming() -> bool:
    """Whether this runs under torch.func's vmap, grad or jvp, or in forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_users_call() -> bool:
    """False under `as_plain_tensors`, where our own code runs, and in the compiler."""
    return not torch.compiler.is_compiling() and torch._C._is_torch_function_enabled()


outside_transforms = temporarily_clear_interpreter_stack


def is_making_a_parameter() -> bool:
    """Whether `nn.Parameter(x)` is calling `x.detach()`, whose result must be of x's own class."""
    frames = islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in frames)
