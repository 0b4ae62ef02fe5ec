"""The ways in which `plan` tries to run a LightningModule's step on a batch of a given shape."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.advisor.trace import Step
from lightning_sharded.modules.forwards import tensors_in
from lightning_sharded.runtime.work import has_tokens
from lightning_sharded.tensors.upstream import tree_map_only

Shape = tuple[int, int]


class _TokenBatch(dict[str, Tensor]):
    """Hugging Face's usual keys. Any other key gives token ids too."""

    def __missing__(self, key: str) -> Tensor:
        return self["input_ids"]


def _token_ids(shape: Shape) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def _token_dict(shape: Shape) -> _TokenBatch:
    return _TokenBatch(
        {key: _token_ids(shape) for key in ("input_ids", "attention_mask", "labels")}
    )


# In this order, since code that unpacks a pair would also take a tensor with two rows.
_BATCHES: dict[str, Callable[[Shape], Any]] = {
    "a dict of input_ids, attention_mask and labels": _token_dict,
    "a pair of token ids and labels": lambda shape: (_token_ids(shape), _token_ids(shape)),
    "a tensor of token ids": _token_ids,
}


def steps_of(model: Any, tokens: int) -> dict[str, Step]:
    """Return the steps to try for a LightningModule, by their descriptions and the best first."""
    steps: dict[str, Step] = {}
    if model.automatic_optimization:
        for name, make_batch in _BATCHES.items():
            steps[f"training_step on {name}"] = partial(_training_step, model, make_batch, tokens)
    has_example = model.example_input_array is not None
    inputs = "example_input_array" if has_example else "token ids"
    steps[f"forward on {inputs}, with no loss"] = partial(_forward, tokens)
    return steps


def _training_step(
    model: Any, make_batch: Callable[[Shape], Any], tokens: int, copied: Any, samples: int
) -> Tensor:
    copied.trainer = model.trainer
    copied.log = copied.log_dict = lambda *args, **kwargs: None  # They need a running loop.
    batch = make_batch((samples, tokens))
    takes_index = len(inspect.signature(copied.training_step).parameters) > 1
    output = copied.training_step(batch, 0) if takes_index else copied.training_step(batch)
    loss = output["loss"] if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError("it returned no loss with a gradient")
    return loss


def _forward(tokens: int, copied: nn.Module, samples: int) -> Tensor:
    example: Any = copied.example_input_array
    if example is None:
        example = _token_ids((samples, tokens))
    else:
        example = tree_map_only(Tensor, partial(_resized, samples, tokens), example)
    if isinstance(example, Mapping):
        outputs = copied(**example)
    else:
        outputs = copied(*example) if isinstance(example, list | tuple) else copied(example)
    sums = [output.sum() for output in tensors_in(outputs, objects=False) if output.requires_grad]
    if not sums:
        raise ValueError("it returned no tensor with a gradient")
    return torch.stack([each.float() for each in sums]).sum()


def _resized(samples: int, tokens: int, example: Tensor) -> Tensor:
    shape = list(example.shape)
    if shape:
        shape[0] = samples
    if has_tokens(example):
        shape[1] = tokens
    return example.new_ones(shape)
