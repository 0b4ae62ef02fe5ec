"""What autograd saves in one call of a block, kept so that it can still be dropped."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.runtime.memory.elementwise import Recipe, recipe_for
from lightning_sharded.runtime.memory.meter import has_storage, storages_in
from lightning_sharded.runtime.memory.upstream import without_torch_functions
from lightning_sharded.tensors.upstream import base_of, saved_tensor_hooks, version_of

CACHED_RESULTS = 2  # A gate's backward needs its result, and then that of its activation function.


class _Values:
    """The values of one storage, which several saved tensors may be views of."""

    def __init__(self, base: Tensor, size: int, recipe: Recipe | None) -> None:
        self.tensor: Tensor | None = base.detach()
        self.size, self.recipe, self.is_kept = size, recipe, True
        self.version = version_of(base)
        self.strides, self.device = base.stride(), base.device

    def computed(self) -> Tensor:
        assert self.recipe is not None
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            result = self.recipe()
            if result.stride() == self.strides and not result.storage_offset():
                return result
            return result.new_empty_strided(result.shape, self.strides).copy_(result)


class _Saved:
    """One saved tensor. Autograd holds it until the backward of its operation has run."""

    def __init__(self, call: "BlockCall", tensor: Tensor, values: _Values | None) -> None:
        self.call, self.values, self.version = call, values, version_of(tensor)
        # A result that kept its own graph would never be freed.
        is_result = tensor.grad_fn is not None and has_storage(tensor)
        self.tensor: Tensor | None = tensor.detach() if is_result else tensor
        self.is_weight = _is_weight(tensor)
        self.for_checkpoint: Any = None
        if values is not None:
            self._view = tensor.shape, tensor.stride(), tensor.storage_offset()

    def read(self) -> Tensor:
        if self.tensor is None:
            assert self.values is not None
            return self.call.compute(self.values).as_strided(*self._view)
        if version_of(self.tensor) != self.version:  # torch does not check this under hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)}."
            )
        return self.tensor


class BlockCall:
    """One forward call of a block. It lives as long as anything that autograd has saved in it.

    Args:
        position: The block's place in the model, which is the same on all ranks.
        inputs: The call's arguments. A recomputation needs them, so they do not count as kept,
            unless saved-tensor hooks such as `activation_offload`'s take them off the device.
        on_recompute: Called when the block's second pass begins.
    """

    def __init__(self, position: int, inputs: Any, on_recompute: Callable[[], None]) -> None:
        self.position, self.on_recompute = position, on_recompute
        self.inputs = weakref.WeakSet(storages_in(inputs))
        self._inputs_stay = saved_tensor_hooks() is None
        self.saved_bytes = self.kept_bytes = 0
        self.is_dropped = False
        self.has_recipes = self.can_run_again = True
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._values: weakref.WeakValueDictionary[int, _Values] = weakref.WeakValueDictionary()
        self._cached: deque[weakref.ref[_Values]] = deque()

    @property
    def awaits_backward(self) -> bool:
        """Whether autograd still holds any of its saved tensors."""
        return bool(self._saved)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Surround the first pass, inside torch's checkpointing."""
        their_pack, their_unpack = saved_tensor_hooks()

        @torch.compiler.disable
        def pack(tensor: Tensor) -> _Saved:
            with without_torch_functions():
                saved = _Saved(self, tensor, self._values_of(tensor))
            saved.for_checkpoint = their_pack(tensor)
            self._saved.add(saved)
            return saved

        def unpack(saved: _Saved) -> Any:
            if saved.call.is_dropped:
                return their_unpack(saved.for_checkpoint)
            with without_torch_functions():
                return saved.read()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    def _values_of(self, tensor: Tensor) -> _Values | None:
        base = base_of(tensor)
        if _is_weight(tensor) or not (has_storage(tensor) and has_storage(base)):
            return None
        storage = tensor.untyped_storage()
        if self._inputs_stay and storage in self.inputs:
            return None
        values = self._values.get(id(storage))
        if values is None:
            is_as_made = not (version_of(base) or base.output_nr or base.storage_offset())
            recipe = recipe_for(base.grad_fn, self._reader_of) if is_as_made else None
            values = self._values[id(storage)] = _Values(base, storage.nbytes(), recipe)
            self.saved_bytes += values.size
            self.kept_bytes += values.size
        if values.tensor is None or values.tensor.dtype != tensor.dtype or tensor.is_complex():
            values.recipe = None  # `as_strided` could not make this view.
        return values

    def _reader_of(self, packed: Any) -> Recipe | None:
        if isinstance(packed, Tensor) and not packed.dim():  # Hooks do not see a Python number.
            return lambda: packed
        if not isinstance(packed, _Saved) or packed.call is not self or packed.tensor is None:
            return None
        if not packed.is_weight:
            return packed.read if has_storage(packed.tensor) else None
        if packed.tensor.dim() > 1 or not has_storage(packed.tensor):
            return None
        copy = packed.tensor.detach().clone()  # The weight may be released by then.
        return lambda: copy

    def compute(self, values: _Values) -> Tensor:
        """Return dropped values. The latest stay for the next operations that need them."""
        if (tensor := values.tensor) is None:
            tensor = values.tensor = values.computed()
            self._cached.append(weakref.ref(values))
            if len(self._cached) > CACHED_RESULTS and (oldest := self._cached.popleft()()):
                oldest.tensor = None
        return tensor

    def _with_recipes(self) -> Iterator[tuple[_Values, Tensor]]:
        for values in list(self._values.values()) if self.has_recipes else ():
            if values.recipe is not None and values.is_kept and values.tensor is not None:
                if version_of(values.tensor) == values.version:
                    yield values, values.tensor

    def are_recipes_exact(self) -> bool:
        """Whether each gives what was saved. A write through `.data` leaves no other trace."""
        with without_torch_functions(), contextlib.suppress(RuntimeError):
            return all(torch.equal(v.computed(), tensor) for v, tensor in self._with_recipes())
        return False  # The graph does not tell all, such as a move to another device.

    def count_again(self) -> None:
        """Leave out of `kept_bytes` what a backward pass has freed."""
        self.kept_bytes = sum(values.size for values in self._values.values() if values.is_kept)

    def drop_elementwise(self) -> None:
        """Drop the tensors that can be computed from the others."""
        for values, _ in self._with_recipes():
            values.tensor, values.is_kept = None, False
            self.kept_bytes -= values.size
        for saved in self._saved:
            if saved.values is not None and not saved.values.is_kept:
                saved.tensor = None
        self.has_recipes = False

    def drop(self) -> None:
        """Drop everything, so that backward runs the block again, if it can."""
        if not self.can_run_again:
            return
        for saved in list(self._saved):
            saved.tensor = saved.values = None
        self.is_dropped, self.has_recipes, self.kept_bytes = True, False, 0


def _is_weight(tensor: Tensor) -> bool:
    """Gathered weights, and their views, have classes of their own."""
    return type(tensor) is not Tensor or isinstance(base_of(tensor), nn.Parameter)
