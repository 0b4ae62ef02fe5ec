"""Running torchao's 8-bit Adam on the blocks that this rank's shards touch.

Between steps its state has the library's own class, with sharded codes and whole scales.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.optim.upstream import new_torchao_moment
from lightning_sharded.tensors.blocks import blocks_of
from lightning_sharded.tensors.quantized_state import is_quantized_state, rebuilt
from lightning_sharded.tensors.shards import take_share
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of
from lightning_sharded.tensors.whole.proxies import LogicalTensor

CLASSES = ("Adam8bit", "AdamW8bit", "AdamFp8", "AdamWFp8")
_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def can_step_on_blocks(optimizer: Optimizer) -> bool:
    """Whether it is one of torchao's optimizers with a byte for each element of its state."""
    return (
        type(optimizer).__module__ == "torchao.optim.adam" and type(optimizer).__name__ in CLASSES
    )


@contextlib.contextmanager
def on_blocks(optimizer: Optimizer) -> Iterator[None]:
    """Swap in plain tensors for the parameters that have gradients, and for their state."""
    state, groups = optimizer.state, [(group, group["params"]) for group in optimizer.param_groups]
    local_state: defaultdict[Any, Any] = defaultdict(dict)
    swapped = []
    with torch.no_grad():
        for group, parameters in groups:
            group["params"] = []
            for parameter in (p for p in parameters if p.grad is not None):
                working, own = parameter, state[parameter]
                if isinstance(parameter, LogicalTensor):
                    _create_state(optimizer, parameter, own, group["amsgrad"])
                    swapped.append(_Swapped(parameter, own))
                    working, own = swapped[-1].working, swapped[-1].working_state
                if working.numel():
                    group["params"].append(working)
                    local_state[working] = own
                else:
                    own["step"] += 1
    optimizer.state = local_state
    try:
        yield
    finally:
        optimizer.state = state
        for group, parameters in groups:
            group["params"] = parameters
    with torch.no_grad():
        for each in swapped:
            each.write_back()


def _create_state(
    optimizer: Optimizer, parameter: Tensor, state: dict[str, Any], amsgrad: bool
) -> None:
    """As the optimizer would for the whole parameter. State that was loaded whole is sharded."""
    if not state:
        shape_only = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
        state["step"] = torch.tensor(0.0)
        for name in list(_SIGNED)[: 3 if amsgrad else 2]:
            state[name] = new_torchao_moment(
                optimizer, shape_only.expand(parameter.shape), _SIGNED[name]
            )
    for name in (name for name in _SIGNED if name in state):
        moment = state[name]
        if is_quantized_state(moment) and not isinstance(moment.codes, LogicalTensor):
            state[name] = rebuilt(moment, codes=take_share(parameter, moment.codes))
        elif type(moment) is Tensor:
            state[name] = take_share(parameter, moment)


class _Swapped:
    """One parameter during the step."""

    def __init__(self, parameter: LogicalTensor, state: dict[str, Any]) -> None:
        values = parameter._sharded_values
        self._shard, self._mesh, self._state = values.local, values.access.mesh, state
        self._moments = [name for name in _SIGNED if name in state]
        self._blocks = None
        if is_quantized_state(first := state[self._moments[0]]):
            self._blocks = blocks_of(values.sharding, first.block_size, self._shard.device)
        assert parameter.grad is not None
        self.working = self._take(parameter).detach()
        self.working.grad = self._take(parameter.grad)
        self.working_state: dict[str, Any] = state | {
            name: self._take_moment(state[name]) for name in self._moments
        }

    def _take(self, tensor: Tensor) -> Tensor:
        with as_plain_tensors():
            shard = local_of(tensor).to(self._shard.device)
        return shard if self._blocks is None else self._blocks.take(shard, self._mesh)

    def _take_moment(self, moment: Any) -> Tensor:
        if self._blocks is None:
            return self._take(moment)
        codes, scale = self._take(moment.codes), moment.scale.to(self._shard.device)
        return (
            rebuilt(moment, codes=codes, scale=scale[self._blocks.numbers]) if len(codes) else codes
        )

    def write_back(self) -> None:
        """Bring the results to the shards, and the scales to all ranks. A collective."""
        if self._blocks is None:
            return
        self._blocks.put(self.working, self._shard)
        for name in self._moments:
            moment, working = self._state[name], self.working_state[name]
            scales = self._shard.new_zeros(0, dtype=moment.scale.dtype)
            if working.numel():
                self._blocks.put(working.codes, local_of(moment.codes))
                scales = working.scale
            self._blocks.share_scales(scales, moment.scale, self._mesh)
