"""The check of a block: split and whole, it must give the same outputs and gradients."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.rng import default_generator
from lightning_sharded.modules.forwards import stored_values, tensors_in
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.checking.conditions import (
    CheckGroup,
    NotingDtypes,
    WithoutDropout,
)
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.probe import Call, constant_weight
from lightning_sharded.parallel.tensor.collectives import (
    CopyOperand,
    CopyToTensorParallel,
    GatherFromTensorParallel,
    Peers,
    ReduceFromTensorParallel,
    ScatterOperand,
    ScatterToTensorParallel,
)
from lightning_sharded.parallel.tensor.layers.install import install_split_layers
from lightning_sharded.parallel.tensor.layers.overlap import CopyAndMultiply
from lightning_sharded.parallel.tensor.linears.layers import linear_kind
from lightning_sharded.parallel.tensor.plan import Block, Source
from lightning_sharded.parallel.tensor.slots import cuts_of
from lightning_sharded.tensors.activation import made_whole
from lightning_sharded.tensors.upstream import is_refused_pointer, tree_leaves, tree_map_only

# Relative errors. In fp32 a right block is near 1e-6, and a norm across a split width near 1e-2.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
READS_POINTERS = "a C++ extension needs them whole"
_OPERANDS = {CopyOperand: True, ScatterOperand: True}
_SPLIT_BEHIND = {ReduceFromTensorParallel: True, GatherFromTensorParallel: True} | dict.fromkeys(
    (CopyToTensorParallel, CopyAndMultiply, ScatterToTensorParallel, *_OPERANDS), False
)


class UnusableInput(Exception):
    """The whole block does not run on this input, or the input leaves a split layer idle."""


class CheckFailed(Exception):
    """The split block is not the whole block. The message says how."""


@dataclass
class _Outcome:
    outputs: list[Tensor]
    grads: dict[str, Tensor | None]  # of parameters by name, and of inputs
    in_region: set[str]  # the parameters that work on split activations
    draws: bool


def check_block(module: nn.Module, block: Block, call: Call, check_group: CheckGroup) -> Block:
    """Check the block on `call`, and return it with what the check has found.

    Only the structure of `module` counts: its weights may have no values.
    """
    if not all(linear_kind(layer).stores_matrix for layer in module.modules()):
        module = copy_module(module, constant_weight)  # Its cuts are those of plain layers.
    own_dtype = next(module.parameters()).dtype
    try:
        return _Comparison(module, block, call, check_group, torch.float32).compare()
    except UnusableInput:  # Some attention kernels take half precision alone.
        half = own_dtype if own_dtype != torch.float32 else torch.bfloat16
        return _Comparison(module, block, call, check_group, half).compare()


class _Comparison:
    def __init__(
        self,
        module: nn.Module,
        block: Block,
        call: Call,
        check_group: CheckGroup,
        dtype: torch.dtype,
    ) -> None:
        self.module, self.block, self.call = module, block, call
        self.check_group, self.dtype, self.peers = (
            check_group,
            dtype,
            Peers(check_group.ranks.group),
        )
        self.device, self.group = check_group.device, check_group.ranks.group
        self.returns_heads = False
        self.tolerance = TOLERANCES[dtype]
        self.operands: set[str] = set()  # whole parameters whose gradients a guard adds up
        cuts = cuts_of(module, block)
        self.cuts = {name: cuts[p] for name, p in module.named_parameters() if p in cuts}

    def compare(self) -> Block:
        in_region = self._compare(training=False) | self._compare(training=True)
        draws = False
        if not self.check_group.shares_generators:
            noisy = self._attempt(CheckFailed, "it raises", split=True, training=True, dropout=True)
            self._agree(CheckFailed, self._drift(noisy))
            draws = noisy.draws
        return replace(
            self.block,
            summed=tuple(sorted(in_region | self.operands)),
            draws=draws,
            returns_heads=self.returns_heads,
        )

    def _compare(self, training: bool) -> set[str]:
        with NotingDtypes() as noted:
            whole = self._attempt(UnusableInput, "it raises", split=False, training=training)
        # Flash attention rounds to half precision, also inside a block that is in fp32.
        self.tolerance = max([self.tolerance, *(TOLERANCES.get(each, 0) for each in noted.dtypes)])
        self._agree(UnusableInput, self._idle_layer(whole))
        for name in self.cuts:  # Only this rank's parts are compared, so the rest can go.
            if (grad := whole.grads.get(name)) is not None:
                whole.grads[name] = self._own_part(name, grad)
        split = self._attempt(CheckFailed, "once split it raises", split=True, training=training)
        self._agree(CheckFailed, self._difference(whole, split))
        return split.in_region

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        part = self.cuts[name].part(whole.detach(), self.peers.rank, self.peers.size)
        return part.clone(memory_format=torch.contiguous_format)

    def _agree(self, error: type[Exception], reason: str | None) -> None:
        if found := [
            r for r in gather_objects(reason, self.check_group.ranks.control) if r is not None
        ]:
            raise error(found[0])

    def _attempt(self, error: type[Exception], verb: str, **how: bool) -> _Outcome:
        reason = None
        try:
            outcome = self._run(**how)
        except CheckFailed as failure:
            reason = str(failure)
        except Exception as failure:
            reason = f"{verb} {type(failure).__name__}: {str(failure).partition(chr(10))[0]}"
            if is_refused_pointer(failure):
                reason = READS_POINTERS
        self._agree(error, reason)
        return outcome

    def _run(self, split: bool, training: bool, dropout: bool = False) -> _Outcome:
        device = self.device
        torch.default_generator.manual_seed(0)
        default_generator(device).manual_seed(0)
        seeds = torch.Generator(device).manual_seed(2)
        copied = copy_module(self.module, partial(self._random_weight, seeds))
        copied.to(device, self.dtype).train(training)
        args, kwargs, inputs = self._inputs(seeds)
        region = None
        if split:
            region = install_split_layers(copied, self.block, self.peers)
            region.randomness.separates, region.randomness.has_drawn = dropout, False
            for name in self.cuts:
                copied.get_parameter(name).data = self._own_part(name, copied.get_parameter(name))
        with contextlib.nullcontext() if dropout else WithoutDropout():
            gathers = self.peers.lazy_gathers
            returned = copied.forward(*args, **kwargs)
            if self.peers.lazy_gathers != gathers:
                raise CheckFailed(f"{self.peers.last_gathered_for} needs them whole")
            self.returns_heads |= any(
                isinstance(leaf, SplitTensor) for leaf in tree_leaves(returned)
            )
            returned = made_whole(returned)
            # What a block stores, such as an auxiliary loss, is an output too.
            stored = [[*stored_values(m), *m.buffers(recurse=False)] for m in copied.modules()]
            filled = [
                value for value in (*args, *kwargs.values()) if isinstance(value, list | dict)
            ]
            found = tensors_in([returned, stored, filled], objects=False)
            outputs = [t for t in found if not isinstance(t, nn.Parameter)]
            leaves: dict[str, Tensor] = {
                name: p for name, p in copied.named_parameters() if p.requires_grad
            }
            roots = [output for output in outputs if output.requires_grad]
            in_region = _reached_while_split(roots, leaves, _SPLIT_BEHIND) - self.cuts.keys()
            self.operands |= _reached_while_split(roots, leaves, _OPERANDS) - self.cuts.keys()
            leaves |= {f"input {i}": tensor for i, tensor in enumerate(inputs)}
            seeds = torch.Generator(device).manual_seed(1)
            weights = [root.new_empty(root.shape).normal_(generator=seeds) for root in roots]
            torch.autograd.backward(roots, weights)
        grads = {name: leaf.grad for name, leaf in leaves.items()}
        draws = region is not None and region.randomness.has_drawn
        copied.to_empty(device="meta")  # Its wrappers make cycles, which would hold the weights.
        return _Outcome([output.detach() for output in outputs], grads, in_region, draws)

    def _random_weight(self, seeds: torch.Generator, weight: Tensor) -> Tensor:
        # The real weights show little: an output layer that starts at zero hides every error.
        if not weight.is_floating_point():
            return torch.zeros_like(weight, device=self.device) if weight.is_meta else weight
        noise = torch.randn(weight.shape, generator=seeds, device=self.device, dtype=self.dtype)
        return (
            noise.mul_(weight.shape[1:].numel() ** -0.5)
            if weight.ndim > 1
            else noise.mul_(0.2).add_(1)
        )

    def _inputs(
        self, seeds: torch.Generator
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[Tensor]]:
        """The call's arguments, with random activations: an example input is often all zeros."""
        call = self.call.copy()
        activations: list[Tensor] = []
        prepared: dict[Tensor, Tensor] = {}
        floats = [t for t in tree_leaves((call.args, call.kwargs)) if _is_float(t)]

        def prepare(tensor: Tensor) -> Tensor:
            if tensor not in prepared:
                dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
                prepared[tensor] = tensor.detach().to(self.device, dtype)
                if tensor.requires_grad or (floats and tensor is floats[0]):
                    activations.append(torch.empty_like(prepared[tensor]))
                    activations[-1].normal_(generator=seeds).requires_grad_()
                    prepared[tensor] = activations[-1].clone()  # The block may write to it.
            return prepared[tensor]

        args, kwargs = tree_map_only(Tensor, prepare, (call.args, call.kwargs))
        return args, kwargs, activations

    def _idle_layer(self, whole: _Outcome) -> str | None:
        if not whole.outputs or any(output.isnan().any() for output in whole.outputs):
            return "it gives no tensor, or NaN"
        for name in self.cuts:
            grad, optional = whole.grads.get(name), "lora_" in name or not name.endswith("weight")
            if not optional and (grad is None or grad.norm() < 1e-6 * _scale(whole)):
                return f"{name} has no effect on its output"
        return None

    def _difference(self, whole: _Outcome, split: _Outcome) -> str | None:
        for name in sorted(split.in_region):
            dist.all_reduce(split.grads[name], group=self.group)
        tolerance = self.tolerance
        if [o.shape for o in whole.outputs] != [o.shape for o in split.outputs]:
            return "once split it returns or stores only a part of a result"
        for expected, found in zip(whole.outputs, split.outputs, strict=True):
            if not (error := _relative_error(found, expected)) <= tolerance:
                return f"once split its output is off by {error:.1%}"
        for name, expected_grad in whole.grads.items():
            found_grad = split.grads[name]
            if expected_grad is None or found_grad is None:
                may_idle = (
                    name.startswith("input ") or "lora_" in name or self.block.source is Source.USER
                )
                if expected_grad is not found_grad or not may_idle:
                    return f"the check cannot follow the gradient of {name}"
                continue
            # The floor is for gradients that are zero but for rounding, as that of a key's bias.
            error = _relative_error(found_grad, expected_grad, floor=1e-2 * _scale(whole))
            if not error <= tolerance:
                return f"once split the gradient of {name} is off by {error:.1%}"
        return None

    def _drift(self, noisy: _Outcome) -> str | None:
        """With dropout on, what is whole must still be the same on all ranks."""
        parts = self.cuts.keys() | noisy.in_region
        grads = [g for name, g in noisy.grads.items() if g is not None and name not in parts]
        errors = []
        for own in (*noisy.outputs, *grads):
            first = own.float().to(self.device).clone(memory_format=torch.contiguous_format)
            dist.broadcast(first, group=self.group, group_src=0)
            errors.append(_relative_error(own.float().to(first.device), first))
        if max(errors) > self.tolerance:
            return "it draws random numbers for a whole activation between its split layers"
        return None


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _scale(outcome: _Outcome) -> float:
    return max(
        (float(g.float().norm()) for g in outcome.grads.values() if g is not None), default=1
    )


def _relative_error(found: Tensor, expected: Tensor, floor: float = 1e-12) -> float:
    if torch.equal(found, expected):  # also a stored mask, whose infinities have no difference
        return 0.0
    difference = float((found.float() - expected.float()).norm())
    return difference / max(float(expected.float().norm()), floor)


def _reached_while_split(
    roots: Sequence[Tensor], leaves: dict[str, Tensor], turns: dict[Any, bool]
) -> set[str]:
    """Walk the graph back from the outputs, and note which leaves lie behind a turn to True."""
    split_behind = {f"{function.__name__}Backward": split for function, split in turns.items()}
    names = {id(parameter): name for name, parameter in leaves.items()}
    pending: list[tuple[Any, bool]] = [(root.grad_fn, False) for root in roots]
    seen, found = set(), set()
    while pending:
        node, split = visit = pending.pop()
        if node is None or visit in seen:
            continue
        seen.add(visit)
        if split and id(getattr(node, "variable", None)) in names:
            found.add(names[id(node.variable)])
        split = split_behind.get(node.name(), split)
        pending += [(earlier, split) for earlier, _ in node.next_functions]
    return found
