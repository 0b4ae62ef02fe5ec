"""Running an elementwise optimizer on this rank's shards, as plain tensors."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_sharded.optim.state import parameters_of
from lightning_sharded.tensors.shards import (
    has_own_format,
    placed_like,
    shares_memory_with,
    take_share,
)
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of, tree_map_only
from lightning_sharded.tensors.whole.proxies import Proxy

# Each updates an element from that element's own gradient and state. A subclass may not.
ELEMENTWISE_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
# These are elementwise too, and their kernels take raw pointers, so they need plain tensors.
DEEPSPEED_ELEMENTWISE = (
    *("adam.fused_adam.FusedAdam", "adam.cpu_adam.DeepSpeedCPUAdam"),
    *("lion.fused_lion.FusedLion", "lion.cpu_lion.DeepSpeedCPULion"),
    "adagrad.cpu_adagrad.DeepSpeedCPUAdagrad",
)
FUSABLE = (optim.SGD, optim.Adam, optim.AdamW)
# torch's fused kernels on the CPU give wrong results for SGD in half precision.
CPU_FUSABLE_DTYPES = (torch.float32, torch.float64)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether it is known to update each element by itself."""
    return type(optimizer) in ELEMENTWISE_OPTIMIZERS or _is_deepspeeds(optimizer)


def _is_deepspeeds(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    name = f"{kind.__module__}.{kind.__name__}"
    return name.removeprefix("deepspeed.ops.") in DEEPSPEED_ELEMENTWISE


def can_step_on_shards(optimizer: Optimizer) -> bool:
    """Whether it is known to give the same result there."""
    return is_elementwise(optimizer) and all_have_shards(optimizer)


def all_have_shards(optimizer: Optimizer) -> bool:
    """Whether none of its parameters is a view of a sharded tensor, which has no own shard."""
    return all(isinstance(p, DTensor) for p in parameters_of(optimizer) if isinstance(p, Proxy))


@contextlib.contextmanager
def on_shards(optimizer: Optimizer) -> Iterator[None]:
    """Surround the step of an optimizer that `can_step_on_shards`."""
    with with_local_shards(optimizer):
        if _is_deepspeeds(optimizer):
            with _no_empty_shards(optimizer):
                yield
        else:
            with _aliases_in_turn(optimizer), _fused(optimizer):
                yield


@contextlib.contextmanager
def with_local_shards(optimizer: Optimizer) -> Iterator[None]:
    """Have the optimizer hold this rank's shards, as plain tensors, and keep the state it makes."""
    state, groups = optimizer.state, [(g, g["params"]) for g in optimizer.param_groups]
    local_state: defaultdict[Any, Any] = defaultdict(dict)
    local_state.update({key: value for key, value in state.items() if not isinstance(key, Tensor)})
    originals: dict[Tensor, Tensor] = {}
    with as_plain_tensors():
        for group, parameters in groups:
            group["params"] = [_local_parameter(parameter) for parameter in parameters]
            for shard, parameter in zip(group["params"], parameters, strict=True):
                originals[shard] = parameter
                if parameter in state:
                    local_state[shard] = _local_state(parameter, state[parameter])
    optimizer.state = local_state
    try:
        yield
    finally:
        optimizer.state = state
        for group, parameters in groups:
            group["params"] = parameters
        with as_plain_tensors():
            for key, value in local_state.items():
                if isinstance(key, Tensor):
                    _store(originals[key], value, state[originals[key]])
                else:
                    state[key] = value


def _local_parameter(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return parameter
    shard = local_of(parameter).detach().requires_grad_(parameter.requires_grad)
    shard.grad = None if parameter.grad is None else local_of(parameter.grad)
    return shard


def _local_state(parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    def localize(value: Tensor) -> Tensor:
        local = local_of(value)
        if local.shape == parameter.shape != local_of(parameter).shape and type(local) is Tensor:
            local = local_of(take_share(parameter, local))
        # A load puts counters where the parameter acts, which is not where an offloaded one steps.
        return local.cpu() if local_of(parameter).is_cpu else local

    return {key: _map_tensors(localize, value) for key, value in state.items()}


def _store(parameter: Tensor, local_state: dict[str, Any], state: dict[str, Any]) -> None:
    def place(value: Tensor) -> Tensor:
        if value.ndim == 0 or value.shape != local_of(parameter).shape:
            return value
        return placed_like(parameter, value)

    for key in state.keys() - local_state.keys():
        del state[key]
    for key, value in local_state.items():
        if not (isinstance(state.get(key), DTensor) and local_of(state[key]) is value):
            state[key] = value if key == "step" else _map_tensors(place, value)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return function(value) if isinstance(value, Tensor) else tree_map_only(Tensor, function, value)


@contextlib.contextmanager
def _no_empty_shards(optimizer: Optimizer) -> Iterator[None]:
    """DeepSpeed's CUDA kernel updates nothing if its last tensor is empty, so each gets a zero."""

    def resize(shard: Tensor, shape: torch.Size) -> None:
        shard.data = shard.new_zeros(shape)
        shard.grad = shard.new_zeros(shape)
        state = optimizer.state[shard]
        state.update({key: v.new_zeros(shape) for key, v in state.items() if torch.is_tensor(v)})

    stepping = (p for p in parameters_of(optimizer) if p.grad is not None)
    empty = {shard: shard.shape for shard in stepping if not shard.numel()}
    for shard in empty:
        resize(shard, torch.Size([1]))
    try:
        yield
    finally:
        for shard, shape in empty.items():
            resize(shard, shape)


@contextlib.contextmanager
def _aliases_in_turn(optimizer: Optimizer) -> Iterator[None]:
    """A GPU's kernel for many tensors would lose updates of parameters that share memory."""
    groups = [
        group
        for group in optimizer.param_groups
        if group.get("foreach") is None and any(map(shares_memory_with, group["params"]))
    ]
    for group in groups:
        group["foreach"] = False
    try:
        yield
    finally:
        for group in groups:
            group["foreach"] = None


@contextlib.contextmanager
def _fused(optimizer: Optimizer) -> Iterator[None]:
    """Only for the step, so that the choice reaches neither a checkpoint nor Lightning's AMP."""
    groups = [group for group in optimizer.param_groups if _can_fuse(optimizer, group)]
    for group in groups:
        group["fused"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state and state["step"].device != parameter.device:
                state["step"] = state["step"].to(parameter.device)
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    if type(optimizer) not in FUSABLE or chosen or group["differentiable"]:
        return False
    stepping = [parameter for parameter in group["params"] if parameter.grad is not None]
    # Fused SGD starts the momentum of all its parameters at once, or of none.
    if len({optimizer.state.get(p, {}).get("momentum_buffer") is None for p in stepping}) > 1:
        return False
    return all(
        (p.dtype in CPU_FUSABLE_DTYPES if p.is_cpu else p.is_floating_point())
        and not has_own_format(p)
        and p.grad.layout == torch.strided
        and p.stride() == p.grad.stride()
        for p in stepping
    )
