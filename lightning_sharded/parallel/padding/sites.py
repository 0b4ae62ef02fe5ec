"""The wrapper around each module of a block, which probes it and then lets it skip."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.modules.forwards import LONGEST_SEARCHED, stored_values
from lightning_sharded.modules.hooks import is_watched_by_user
from lightning_sharded.parallel.padding.attention import (
    AttentionByRow,
    attention_arguments,
    hidden_keys_seen,
    on_own_heads,
)
from lightning_sharded.parallel.padding.tokens import Tokens, is_split_by_token, sizes_of_gradient
from lightning_sharded.parallel.padding.tokenwise import is_tokenwise
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.tensors.nested import leaves_in
from lightning_sharded.tensors.upstream import current_backward, is_transforming, saved_tensor_hooks

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Verdict(IntEnum):
    """What probing has found of a module. Where findings differ, the highest holds."""

    PACKS = 1  # It gets the kept tokens alone.
    ATTENDS = 2  # Its attention runs row by row.
    MIXES = 3  # It gets the padded batch, though the modules inside it may skip.
    IS_NEEDED = 4  # The same, since the loss depends on its outputs at hidden positions.


class Known(Enum):
    """The modules that are known to treat each token alone."""

    LINEAR = auto()
    EXPERTS = auto()  # They take a row for each token, in each of their arguments.


class Batch(NamedTuple):
    """A mask's tokens, and the verdicts as they stood, which a recomputation must follow too."""

    tokens: Tokens
    verdicts: Mapping[int, Verdict]  # by the number of a site


@dataclass
class Probe:
    """What one call of a module has shown."""

    key: tuple[bool, int]  # whether the padding was trailing, and the site's number
    verdict: Verdict = Verdict.PACKS
    sizes: list[Tensor] = field(default_factory=list)  # as `sizes_of_gradient` gives them


class Calls(TorchFunctionMode):
    """What the sites of one model share. As a mode, it shows each operation to the open probes."""

    def __init__(self) -> None:
        super().__init__()
        self.batch: Batch | None = None  # of the block that is running
        self.latest: Batch | None = None
        # A recomputation comes with no mask, but with the input that it had.
        self.by_input: weakref.WeakKeyDictionary[Any, Batch | None] = weakref.WeakKeyDictionary()
        self.is_in_block = self.is_packed = self.is_paused = False
        self.may_overflow = False  # as in fp16, where NaN only tells the loss scaler to back off
        self.compile: Compile | None = None  # where a compiled block may compile its parts
        # Its saved-tensor hooks and grad mode. Others mean a recomputation that will bypass it.
        self.state_of_block: Any = None
        self.open_probes: list[Probe] = []
        self.probes: dict[int, Probe] = {}  # by their id: those that backward has reached
        self.dependence: dict[int, Tensor] = {}  # on hidden positions, by the site that skipped

    @contextlib.contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        """Return a context in which these attributes have these values."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def report(self, site: int, size: Tensor) -> None:
        """Note how much has depended on what a site has skipped."""
        size = size.nan_to_num() if self.may_overflow else size
        self.dependence[site] = size + self.dependence.get(site, 0)

    def observe(self, probe: Probe, output: Tensor, to_rows: Callable[[Tensor], Tensor]) -> None:
        """Have backward show the probe the gradient of an output."""
        assert self.batch is not None
        is_kept = self.batch.tokens.flags_for(output)
        output = output.part if isinstance(output, SplitTensor) else output

        def on_gradient(grad: Tensor | None) -> None:
            if grad is not None:
                probe.sizes.append(sizes_of_gradient(to_rows(grad), is_kept))
                self.probes[id(probe)] = probe

        if output.requires_grad:
            output.register_hook(on_gradient)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := on_own_heads(self, func, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        if self.is_paused or self.batch is None:
            return result
        tokens, innermost = self.batch.tokens, self.open_probes[-1]
        given = attention_arguments(tokens, func, args, kwargs)
        if given is not None or not is_tokenwise(tokens.shape, func, args, kwargs):
            for probe in self.open_probes:
                if probe.verdict is Verdict.PACKS:
                    probe.verdict = Verdict.MIXES
        if given is not None:
            innermost.verdict = Verdict.ATTENDS
            self.observe(innermost, result, lambda grad: grad.transpose(1, 2).flatten(2))
            if (mask := given.get("attn_mask")) is not None:
                seen = hidden_keys_seen(tokens, mask)
                innermost.sizes.append(torch.stack([seen, torch.zeros_like(seen)]))
        return result


class Site:
    """Goes around the forward of one module in a block.

    Args:
        block: The block that it is in.
        known: The modules that are known. No site lies inside such a one.
        can_compile: Whether a graph may start and end with it.
    """

    def __init__(
        self,
        number: int,
        module: nn.Module,
        block: nn.Module,
        calls: Calls,
        known: Mapping[nn.Module, Known],
        can_compile: bool,
    ) -> None:
        self._number, self._calls, self._block = number, calls, block
        self._is_known, self._is_flat = module in known, known.get(module) is Known.EXPERTS
        self._has_products = any(member in known for member in module.modules())
        self._can_compile = can_compile and not self._is_known
        self._compiled: Callable[..., Any] | None = None
        self._inner = [inner for inner in module.modules() if inner is not module]
        self._members = list(module.modules())
        self._report = partial(calls.report, number)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the module on the kept tokens, if its verdict allows that."""
        calls = self._calls
        if torch.compiler.is_compiling() or calls.is_packed or is_transforming():
            return forward(*args, **kwargs)
        was_paused = calls.is_paused
        with calls.having(is_paused=True):
            batch = find_batch(calls, first_tensor(args, kwargs))
            if batch is None:
                return forward(*args, **kwargs)

            def run(*given: Any) -> Any:
                with calls.having(is_paused=was_paused or self._is_known):
                    return self._fastest(forward)(*given, **kwargs)

            with calls.having(batch=batch, is_in_block=True):
                try:
                    return self._run(batch, run, args, self._takes(batch, args, kwargs))
                finally:
                    if not self._is_known:
                        batch.tokens.forget_input()

    def _fastest(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """On the kept tokens, a graph has only their number to vary, so one serves all batches."""
        calls = self._calls
        if not (calls.compile and calls.is_packed and self._can_compile) or calls.open_probes:
            return forward
        if (saved_tensor_hooks(), torch.is_grad_enabled()) != calls.state_of_block:
            warn_on_first_rank(
                "With skip_padding, a block that recomputes itself runs eagerly. Use the "
                "strategy's activation_checkpointing=True in place of the model's own.",
                SlowPathWarning,
            )
            return forward
        self._compiled = self._compiled or calls.compile(forward)
        return self._compiled

    def _takes(self, batch: Batch, args: Any, kwargs: Any) -> bool:
        """Whether the call has nothing but a tensor of tokens, or those that experts take."""
        has_one = len(args) == 1 or (self._is_flat and len(args) > 1)
        return has_one and not kwargs and all(batch.tokens.fit(x, self._is_flat) for x in args)

    def _run(self, batch: Batch, run: Callable[..., Any], args: Any, takes_tokens: bool) -> Any:
        tokens, verdict = batch.tokens, batch.verdicts.get(self._number)
        if verdict is Verdict.PACKS and takes_tokens and not is_watched_by_user(self._inner):
            if is_split_by_token(args[0]) and not self._has_products:
                return run(*args)  # A norm costs less than sending its tokens.
            packed = [tokens.packed(arg) for arg in args]
            with self._calls.having(is_packed=True):
                output = run(*packed)
            self._calls.may_overflow |= output.dtype == torch.float16
            return tokens.padded(output, self._report, args[0])
        if verdict is Verdict.ATTENDS:
            with self._calls.having(compile=None), AttentionByRow(tokens, self._report):
                return run(*args)
        if verdict is None and torch.is_grad_enabled() and (takes_tokens or not self._is_known):
            return self._probe(tokens, run, args, takes_tokens)
        return run(*args)

    def _probe(self, tokens: Tokens, run: Callable[..., Any], args: Any, takes_tokens: bool) -> Any:
        calls = self._calls
        probe = Probe((tokens.is_trailing, self._number))
        mode = contextlib.nullcontext() if calls.open_probes else calls
        with calls.having(open_probes=[*calls.open_probes, probe]), mode:
            output = run(*args)
        attributes = [stored_values(member) for member in self._members]
        stored = leaves_in(attributes, last=LONGEST_SEARCHED)
        shapes = (each.shape for each in stored if isinstance(each, Tensor))
        is_alone = takes_tokens and not any(shape[:2] == tokens.shape for shape in shapes)
        if probe.verdict is Verdict.PACKS and is_alone and tokens.fit(output, self._is_flat):
            is_split = isinstance(output, SplitTensor)
            trains = any(parameter.requires_grad for parameter in self._block.parameters())
            if trains and not (is_split or output.requires_grad):  # a frozen layer at the start
                output = output + output.new_zeros((), requires_grad=True)
            calls.observe(probe, output, lambda grad: grad)
        elif probe.verdict is not Verdict.ATTENDS:
            probe.verdict, calls.probes[id(probe)] = Verdict.MIXES, probe
        return output


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the call's first tensor, if that is a plain dense one or has its tokens split."""
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    is_plain = type(first) is Tensor and first.layout == torch.strided and not first.is_nested
    return first if is_plain or is_split_by_token(first) else None


def _memories_of(input: Tensor | None) -> list[Any]:
    """What a call's input may have in common with that of its recomputation."""
    if not isinstance(input, SplitTensor):
        return [] if input is None else [input.untyped_storage()]
    source = input.scattered_from and input.scattered_from()
    return [input.part.untyped_storage(), *([] if source is None else [source])]


def find_batch(calls: Calls, input: Tensor | None) -> Batch | None:
    """Return the batch of the block that is running, or of the call that is being recomputed."""
    if calls.is_in_block:
        calls.by_input.update(dict.fromkeys(_memories_of(input), calls.batch))
        return calls.batch
    if current_backward() == -1:
        return None
    for memory in _memories_of(input):
        # The modules that follow in the recomputation get new inputs, and go by the latest.
        calls.latest = calls.by_input.get(memory, calls.latest)
    return calls.latest
