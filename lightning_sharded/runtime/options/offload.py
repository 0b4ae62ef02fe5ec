"""Keeping what the blocks save for backward in pinned host memory.

Note [The order of the copies]

All copies run on one side stream, and the host never waits for them.

- Forward: as block n starts, the copy of what block n-1 saved starts too, and the device's memory
  for block n-2 is released. So a copy has a whole block's time, and the last block makes none.
- Backward: as block n first reads a saved tensor, the copy back for block n-1 starts.

There are three waits. A copy waits for the work queued before it, which writes its source or may
still use the memory of its target. A read waits for the copy back. And the stream that computes
waits for a copy before its memory is released, since the allocator would reuse that at once.
`record_stream` would do for the last, but a host that runs ahead would then hold many blocks.

Only autograd's graph owns the copies, so they go when it does.
"""

import weakref
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.sharding.weights.weight import weight_of
from lightning_sharded.sharding.weights.working import current_parameter
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    base_of,
    current_backward,
    is_in_function_forward,
    is_transforming,
    saved_tensor_hooks,
    version_of,
)

LEAST_BYTES = 1024  # A smaller tensor is not worth a copy.
Unpack = Callable[[], Tensor]


class _Memory:
    """One storage, which several saved tensors may view: on the device, on the host, or both."""

    def __init__(self, storage: UntypedStorage, version: int, side: Any) -> None:
        self.version, self._side, self._device = version, side, storage.device
        self.on_device: UntypedStorage | None = storage
        self.on_host: Tensor | None = None
        self.notes: list[Any] = []  # its entry in the offloader's `by_storage`, if any
        self._latest = weakref.ref(storage)  # Other code may keep it on the device, as a mask.
        self._streams = torch.get_device_module(self._device)
        self._computing = self._streams.current_stream(self._device)
        self._copied: Any = None  # the event after the latest copy

    def start_copy_to_host(self) -> None:
        assert self.on_device is not None
        source = _as_tensor(self.on_device, torch.uint8)
        is_pinned = self._device.type != "cpu"
        host = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        self._start_copy(source, host)
        self.on_host = host

    def fetch(self) -> UntypedStorage:
        """Return the storage on the device. Call `wait_before_read` before any use of it."""
        if self.on_device is None:
            self.on_device = self._latest()
        if self.on_device is None:
            assert self.on_host is not None
            self._computing = self._streams.current_stream(self._device)
            target = torch.empty_like(self.on_host, device=self._device, pin_memory=False)
            self._start_copy(self.on_host, target)
            self.on_device = target.untyped_storage()
            self._latest = weakref.ref(self.on_device)
        return self.on_device

    def _start_copy(self, source: Tensor, target: Tensor) -> None:
        self.wait_before_copy()
        with self._streams.stream(self._side):
            target.copy_(source, non_blocking=True)
        self._copied = self._streams.Event()
        self._copied.record(self._side)

    def wait_before_copy(self) -> None:
        self._side.wait_stream(self._computing)

    def wait_before_read(self) -> None:
        if self._copied is not None:
            self._copied.wait(self._streams.current_stream(self._device))

    def wait_before_release(self) -> None:
        if self._copied is not None and self.on_device is not None:
            self._copied.wait(self._computing)

    def release(self) -> None:
        self.wait_before_release()
        self.on_device = None

    __del__ = release  # A graph may be dropped while a copy runs.


class _Call:
    """What one call of a block has saved."""

    def __init__(self, previous: "Callable[[], _Call | None]") -> None:
        self.previous = previous  # a weak reference
        self.memories: weakref.WeakSet[_Memory] = weakref.WeakSet()


class Offloader:
    """Offloads what some modules of one model save. See Note [The order of the copies].

    Args:
        by_storage: What other code has noted of a storage, which then holds for its copy too.
    """

    def __init__(self, device: torch.device, by_storage: MutableMapping[Any, Any]) -> None:
        self._device, self._by_storage = device, by_storage
        self._side = torch.get_device_module(device).Stream()
        self._known: MutableMapping[UntypedStorage, weakref.ref[_Memory]]
        self._known = weakref.WeakKeyDictionary()
        self._on_device: weakref.WeakSet[_Memory] = weakref.WeakSet()
        self._latest_call: Callable[[], _Call | None] = lambda: None
        self._call_in_backward: Callable[[], _Call | None] = lambda: None
        self._is_in_call = False

    def take_up(self, module: nn.Module) -> None:
        """Wrap the module. A recomputation must lie inside, so that its inputs are offloaded."""
        wrap_forward(module, partial(self._around, module))

    def _around(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_eager = not (torch.compiler.is_compiling() or is_transforming())
        if not is_eager or self._is_in_call or current_backward() != -1:
            return forward(*args, **kwargs)
        outer = saved_tensor_hooks()
        if _is_in_models_own_checkpoint(outer):
            warn_on_first_rank(
                "activation_offload cannot reach the inputs that a model's own checkpointing "
                "keeps. Use the strategy's activation_checkpointing=True in place of that.",
                SlowPathWarning,
            )
            return forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._advance()
        call = _Call(self._latest_call)
        pack = partial(self._pack, call, _Weights(module), outer)
        self._is_in_call = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
                return forward(*args, **kwargs)
        finally:
            self._is_in_call = False
            self._end(call)

    def _advance(self) -> None:
        self._call_in_backward = lambda: None
        for memory in list(self._on_device):
            if memory.on_host is None:
                memory.start_copy_to_host()
            else:
                memory.release()
                self._on_device.remove(memory)

    def _end(self, call: _Call) -> None:
        for memory in call.memories:
            self._latest_call = weakref.ref(call)
            if memory.on_device is not None and memory.on_device in self._by_storage:
                memory.notes = [self._by_storage[memory.on_device]]

    def _pack(self, call: _Call, weights: "_Weights", outer: Any, tensor: Tensor) -> Unpack:
        """The user's `outer` hooks come first. If they give a tensor, that is offloaded."""
        packed = tensor if outer is None else outer[0](tensor)
        if self._is_worth_a_copy(packed) and packed not in weights:
            unpack = self._offloaded(call, packed)
        elif outer is None:
            unpack = kept_on_device(tensor)
        else:
            return partial(outer[1], packed)
        return unpack if outer is None else lambda: outer[1](unpack())

    def _is_worth_a_copy(self, value: Any) -> bool:
        if type(value) is not Tensor or value.device.type != self._device.type:
            return False
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        is_plain = is_dense and not (value.is_conj() or value.is_neg())
        return is_plain and value.untyped_storage().nbytes() >= LEAST_BYTES

    def _offloaded(self, call: _Call, tensor: Tensor) -> Unpack:
        storage, version = tensor.untyped_storage(), version_of(tensor)
        memory = self._known[storage]() if storage in self._known else None
        if memory is None or memory.version != version:
            memory = _Memory(storage, version, self._side)
            self._known[storage] = weakref.ref(memory)
        memory.fetch()
        self._on_device.add(memory)
        call.memories.add(memory)
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        counter = tensor.detach()  # It goes on counting the tensor's writes, without its memory.
        counter.data = tensor.new_empty(0)

        def unpack() -> Tensor:
            _require_unchanged(counter, version)
            self._prefetch(call)
            storage = self._fetch(memory)
            memory.wait_before_read()
            return _as_tensor(storage, *layout)

        return unpack

    def _prefetch(self, call: _Call) -> None:
        if self._call_in_backward() is call:
            return
        self._call_in_backward, previous = weakref.ref(call), call.previous()
        wanted = [*call.memories, *(previous.memories if previous else ())]
        for memory in set(self._on_device).difference(wanted):  # as retain_graph leaves them
            if memory.on_host is not None:
                memory.release()
                self._on_device.remove(memory)
        for memory in wanted:
            self._fetch(memory)

    def _fetch(self, memory: _Memory) -> UntypedStorage:
        storage = memory.fetch()
        self._on_device.add(memory)
        for note in memory.notes:
            self._by_storage.setdefault(storage, note)
        return storage


class _Weights:
    """Tells a module's weights and their casts from activations. The engine releases weights."""

    def __init__(self, module: nn.Module) -> None:
        found = [(p, weight_of(current_parameter(p))) for p in module.parameters()]
        working = [p if weight is None else weight.unsharded_param for p, weight in found]
        with as_plain_tensors():
            self._storages = weakref.WeakSet(each.untyped_storage() for each in working)
            self._dtypes = {tuple(sorted(each.shape)): each.dtype for each in working}

    def __contains__(self, tensor: Tensor) -> bool:
        base = base_of(tensor)
        if isinstance(base, nn.Parameter) or tensor.untyped_storage() in self._storages:
            return True
        # A cast has a weight's shape in another dtype, and comes straight from a leaf.
        shape = tuple(sorted(base.shape))
        if type(base) is not Tensor or self._dtypes.get(shape, base.dtype) == base.dtype:
            return False
        sources = base.grad_fn.next_functions if base.grad_fn else ()
        return all(node is None or not node.next_functions for node, _ in sources)


def _is_in_models_own_checkpoint(hooks: Any) -> bool:
    origin = hooks and getattr(hooks[0], "__module__", None)
    return origin == "torch.utils.checkpoint" or is_in_function_forward()


def _as_tensor(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def kept_on_device(tensor: Tensor) -> Unpack:
    """Pack a saved tensor as autograd does without hooks, and return what unpacks it."""
    # A saved output must be detached, or it and its node would keep each other alive.
    kept = tensor if tensor.grad_fn is None else tensor.detach()
    with as_plain_tensors():
        version = version_of(kept)

    def unpack() -> Tensor:
        _require_unchanged(kept, version)
        return kept

    return unpack


def _require_unchanged(tensor: Tensor, version: int) -> None:
    """autograd leaves this check out for a tensor that hooks have packed."""
    with as_plain_tensors():
        is_changed = version_of(tensor) != version
    if is_changed:
        raise RuntimeError(
            "A tensor that a block saved for backward has been modified by an inplace operation. "
            "Write to a clone of it. torch.autograd.set_detect_anomaly(True) shows where it was "
            "saved."
        )
