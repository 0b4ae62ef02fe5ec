"""Seeing the torch calls of a step, but for those in the layers, where nearly all of them are."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lightning_sharded.batch import upstream
from lightning_sharded.batch.buffers import Buffers
from lightning_sharded.batch.formulas import Kind, Leaf, walk
from lightning_sharded.batch.loss_weights import IGNORED_LABEL, labels_of, predicted_tokens
from lightning_sharded.batch.tracing import Tracer
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.sharding.units.grouping import choose_units
from lightning_sharded.tensors.upstream import base_of, called_name, is_transforming

_COLLECTIVES = frozenset(
    "all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all all_to_all_single "
    "broadcast gather reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor "
    "scatter".split()
)
_SAMPLING = frozenset(
    "bernoulli bernoulli_ exponential_ multinomial normal normal_ poisson rand rand_like randint "
    "randint_like randn randn_like random_ randperm uniform_".split()
)
# The compiler shows a call as it is written. Eager mode names each option.
_LOSS_ARGUMENTS = "input target weight size_average ignore_index reduce reduction".split()
_LOSS_DEFAULTS = {"weight": None, "ignore_index": IGNORED_LABEL, "reduction": "mean"}


class SamplesOfTensors:
    """How many samples the batch has from which a tensor was made, before it reaches a model."""

    def __init__(self) -> None:
        self._samples = WeakIdKeyDictionary()

    def note(self, fields: Iterable[Any], samples: int) -> None:
        """Note the tensors of a batch that a loader hands out."""
        self._samples.update((each, samples) for each in fields if isinstance(each, Tensor))

    def pass_on(self, source: Any, result: Any) -> None:
        """Note a call, such as the one that moves a batch to the device."""
        if self._samples and type(source) is type(result) is Tensor and source in self._samples:
            if not result.requires_grad:
                self._samples[result] = self._samples[source]

    def find(self, inputs: Iterable[Any]) -> int | None:
        """Return the samples of the largest batch among these, or None if none is known."""
        tensors = (each for each in inputs if type(each) is Tensor)
        found = (self._samples.get(each, self._samples.get(base_of(each))) for each in tensors)
        return max((samples for samples in found if samples is not None), default=None)


class Watch(TorchFunctionMode):
    """Shows each call to the tracer and to the buffers.

    Args:
        backward: Takes a direct `loss.backward()`, as the function and the loss. It returns
            whether it has run it.
        on_sampling: Called when the step draws random numbers, other than for dropout.
    """

    def __init__(
        self,
        tracer: Tracer,
        buffers: Buffers,
        backward: Callable[[Callable[..., Any], Tensor], bool],
        on_sampling: Callable[[], None],
    ) -> None:
        super().__init__()
        self._on_sampling = on_sampling
        self._tracer, self._buffers, self._backward = tracer, buffers, backward
        self._wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.users_collectives = 0
        self.samples_of = SamplesOfTensors()

    def switch(self, on: bool) -> None:
        """Start or stop watching this thread's calls."""
        upstream.switch(self, on)

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        """Return a context in which this thread's calls are watched, or are not."""
        was_on = upstream.is_on(self)
        if on != was_on:
            self.switch(on)
        try:
            yield
        finally:
            if on != was_on:
                self.switch(was_on)

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            result = func(*args, **kwargs)
            if func is F.cross_entropy or func is F.nll_loss:
                given = dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
                self._tracer.note_in_graph(result, _LOSS_DEFAULTS | given)
            return result
        if is_transforming():
            return func(*args, **kwargs)
        name = called_name(func) if func.__name__ == "__get__" else func.__name__
        if name == "backward" and (loss := _only_tensor(args[0])) is not None:
            if self._backward(lambda own: func(own, *args[1:], **kwargs), loss):
                return None
        before = self._tracer.before(name, args)
        self._buffers.before(name, args)
        result = func(*args, **kwargs)
        self._buffers.note(func, args, result)
        self._tracer.after(name, before, kwargs, result)
        self.samples_of.pass_on(args[0] if args else None, result)
        if name in _SAMPLING:
            self._on_sampling()
        if name in _COLLECTIVES and _is_users_collective(func):
            self.users_collectives += 1
            if name == "all_reduce":
                self._tracer.note_sync(args[0], args[0])
        return result

    def take_up(self, model: nn.Module) -> None:
        """Get ready for a model, or for the modules that were added to it."""
        for layer, members in choose_units(model).items():
            if layer not in self._wrapped and len(members) == len(list(layer.modules())):
                self._wrapped.add(layer)
                if not self._buffers.must_watch(layer):
                    wrap_forward(layer, partial(self._call_layer, set()))
        for module in model.modules():
            if hasattr(type(module), "loss_function") and module not in self._wrapped:
                self._wrapped.add(module)
                wrap_forward(module, partial(self._call_hugging_face, type(module).__name__))

    def _call_layer(
        self, plain_calls: set[Hashable], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Each kind of call is watched until it has once shown us nothing."""
        if torch.compiler.is_compiling() or not upstream.is_on(self):
            return forward(*args, **kwargs)
        given = tuple(
            name for name, value in (*enumerate(args), *kwargs.items()) if value is not None
        )
        kind = torch.is_grad_enabled(), given
        if kind in plain_calls:
            upstream.switch(self, False)
            try:
                return forward(*args, **kwargs)
            finally:
                upstream.switch(self, True)
        tracer, collectives = self._tracer, self.users_collectives
        leaves, samples_taken = tracer.leaves_made, set(tracer.loops.taken)
        output = forward(*args, **kwargs)
        if (leaves, collectives) == (tracer.leaves_made, self.users_collectives):
            plain_calls.add(kind)
        if tracer.leaves_made - leaves < tracer.samples:
            tracer.loops.taken = samples_taken  # It took apart others, such as q, k and v.
        return output

    def _call_hugging_face(
        self, class_name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A fused kernel may compute the model's loss, which is still a mean over its labels."""
        output = forward(*args, **kwargs)
        if torch.compiler.is_compiling() or not upstream.is_on(self):
            return output
        loss, labels = getattr(output, "loss", None), labels_of(kwargs)
        if labels is None or labels.ndim != 2 or labels.dtype != torch.long:
            return output
        if type(loss) is Tensor and not loss.ndim:
            formula = self._tracer.formula_of(loss)
            leaves = [part for part in walk(formula or 0.0) if isinstance(part, Leaf)]
            if not any(leaf.kind in (Kind.MEAN, Kind.TOTAL) for leaf in leaves):
                is_causal = class_name.endswith(("CausalLM", "LMHeadModel"))
                count = predicted_tokens(kwargs) if is_causal else (labels != IGNORED_LABEL).sum()
                with self.switched(False):
                    self._tracer.note_mean(loss, count)
        return output


def _only_tensor(roots: Any) -> Tensor | None:
    """`Tensor.backward` takes a tensor, and `autograd.backward` a tuple of them."""
    root = roots[0] if isinstance(roots, tuple) and len(roots) == 1 else roots
    return root if isinstance(root, Tensor) else None


def _is_users_collective(func: Any) -> bool:
    if not (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return False
    frames = traceback.walk_stack(sys._getframe(2))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    caller = next((package for package in packages if package != "torch"), None)
    return caller not in ("lightning_sharded", "deepspeed")
