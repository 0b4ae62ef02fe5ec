"""Letting Hugging Face's `from_pretrained` run as usual, with large weights left in their files.

It maps a file, and then casts, joins or quantizes each weight and puts it on its module. We give it
a `Pending` tensor in place of the cast one, and the module gets a deferred parameter.
"""

import contextlib
import math
import os
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.init import upstream
from lightning_sharded.init.deferred import SMALLEST, Draws, deferring, read_later, without_values
from lightning_sharded.init.mapped import MappedFiles
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
    tree_leaves,
    tree_map_only,
)

# transformers otherwise reads in other threads, where our mode is not active.
ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_REARRANGES = frozenset("stack cat chunk split transpose T permute contiguous view reshape".split())


class Pending(LazyTensor):
    """A weight on its way from a file to its module. Any use but rearranging reads it."""

    read: Callable[[], Tensor]
    computed: Tensor | None = None

    @staticmethod
    def of(like: Tensor, device: torch.device, read: Callable[[], Tensor]) -> "Pending":
        """Return one with the shape and the dtype of `like`, whose values `read` gives."""
        nothing = torch.full((), math.nan, dtype=like.dtype, device=device)
        pending = nothing.expand(like.shape).as_subclass(Pending)
        pending.read = read
        return pending

    @override
    def materialize(self) -> Tensor:
        if self.computed is None:
            self.computed = self.read().to(self.device)
        return self.computed

    @classmethod
    @override
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = called_name(func)
        tensors: list[Any] = [v for v in tree_leaves((args, kwargs)) if isinstance(v, Tensor)]
        if any(not isinstance(each, Pending) or each.computed is not None for each in tensors):
            return super().compute(func, args, kwargs)
        if name == "detach":  # These two make it a parameter.
            return Pending.of(args[0], args[0].device, args[0].read)
        if name == "requires_grad_":
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name not in _REARRANGES:
            return super().compute(func, args, kwargs)

        def run(values_of: Callable[[Pending], Tensor]) -> Any:
            own_args, own_kwargs = tree_map_only(Pending, values_of, (args, kwargs))
            return func(*own_args, **own_kwargs)

        def read(position: int) -> Tensor:
            values: Tensor = tree_leaves(run(lambda each: each.read()))[position]
            return values.contiguous()

        likes = run(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        results = tuple(
            Pending.of(like, tensors[0].device, partial(read, position))
            for position, like in enumerate(tree_leaves(likes))
        )
        return results[0] if isinstance(likes, Tensor) else results


class _Loading(TorchFunctionMode):
    def __init__(self) -> None:
        self._files = MappedFiles()
        self._just_mapped: tuple[int, upstream.Quantizer] | None = None  # an address
        self._being_packed: tuple[Any, Callable[[], Tensor], torch.device] | None = None
        self.has_deferred = self.has_loaded_whole = False  # a large weight of `from_pretrained`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = called_name(func), kwargs or {}
        if name == "to" and self._just_mapped is not None:
            (address, quantizer), self._just_mapped = self._just_mapped, None
            if args[0].data_ptr() == address:
                return self._in_place_of_cast(args[0], quantizer, func, args[1:], kwargs)
        if name == "data" and len(args) == 2 and isinstance(args[1], Pending):
            self._being_packed = args[0], args[1].read, args[1].device
            return func(args[0], args[1].materialize())
        result = func(*args, **kwargs)
        # So safetensors makes a tensor of a mapped file.
        if name == "asarray" and args and isinstance(args[0], torch.UntypedStorage):
            quantizer = upstream.quantizer_of_running_load()
            if quantizer is not upstream.Quantizer.UNKNOWN:
                self._just_mapped = result.data_ptr(), quantizer
        return result

    def _in_place_of_cast(
        self, mapped: Tensor, quantizer: upstream.Quantizer, to: Any, args: Any, kwargs: Any
    ) -> Tensor:
        target = to(mapped.new_empty(0), *args, **kwargs)
        # bitsandbytes takes packed bytes past our class, so those stay mapped.
        self.has_deferred |= quantizer is upstream.Quantizer.PACKED
        is_plain = quantizer is not upstream.Quantizer.PACKED and target.is_floating_point()
        if is_plain and (stored := self._files.locate(mapped, target.dtype)):
            return Pending.of(target.new_empty(()).expand(mapped.shape), target.device, stored)
        return mapped.to(target.dtype)

    def on_parameter(self, module: nn.Module, name: str, parameter: Any) -> Tensor | None:
        """Return the deferred parameter that a module gets in place of a pending one."""
        if self._being_packed is not None and self._being_packed[0] is parameter:
            (_, read, device), self._being_packed = self._being_packed, None
            if getattr(parameter, "bnb_quantized", False):
                parameter.data = parameter.data.cpu()
                parameter.quant_state.to("cpu")
                how = parameter.blocksize, parameter.quant_type, parameter.quant_storage
                read_later(parameter, partial(_packed, read, device, *how))
                self.has_deferred = True
        if not isinstance(parameter, Pending):
            self.has_loaded_whole = self.has_loaded_whole or _is_loaded_whole(parameter)
            return None
        if parameter.computed is None and parameter.numel() >= SMALLEST:
            new = without_values(parameter.shape, parameter.dtype, parameter.requires_grad)
            read_later(new, parameter.read)
            self.has_deferred = True
        else:
            new = nn.Parameter(parameter.materialize().cpu(), parameter.requires_grad)
        upstream.mark_as_loaded(new)
        return new

    def on_buffer(self, module: nn.Module, name: str, buffer: Any) -> Tensor | None:
        """Return the values that a module gets in place of a pending buffer."""
        if not isinstance(buffer, Pending):
            return None
        values = buffer.materialize().cpu()
        upstream.mark_as_loaded(values)
        return values


def _is_loaded_whole(parameter: Any) -> bool:
    """It goes by the result alone, so that it also notices if transformers reads in a new way."""
    if not isinstance(parameter, nn.Parameter) or parameter.is_meta or parameter.numel() < SMALLEST:
        return False
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "from_pretrained" in callers


def _packed(read: Callable[[], Tensor], device: torch.device, *how: Any) -> Tensor:
    """Quantize the weight once more. Its scales were kept, and its bytes were not."""
    packed: Tensor = torch.ops.bitsandbytes.quantize_4bit(read().to(device), *how)[0]
    return packed


@contextlib.contextmanager
def deferring_with_pretrained(draws: Draws) -> Iterator[None]:
    """As `deferring`, where `from_pretrained` also leaves large weights in their files."""
    loading, hooks = _Loading(), nn.modules.module
    with deferring(draws), contextlib.ExitStack() as stack:
        if ONE_THREAD not in os.environ:
            os.environ[ONE_THREAD] = "1"
            stack.callback(os.environ.pop, ONE_THREAD)
        stack.enter_context(hooks.register_module_parameter_registration_hook(loading.on_parameter))  # type: ignore[arg-type]
        stack.enter_context(hooks.register_module_buffer_registration_hook(loading.on_buffer))  # type: ignore[arg-type]
        with loading:
            yield
    if loading.has_loaded_whole and not loading.has_deferred:
        warn_on_first_rank(
            "from_pretrained has loaded the whole model on each rank, and has not left its weights "
            "in their files. That is right, but may not fit in memory. It needs Linux, safetensors "
            "files, no quantizer but bitsandbytes' 4-bit one, and a tested release of "
            "transformers.",
            SlowPathWarning,
        )
