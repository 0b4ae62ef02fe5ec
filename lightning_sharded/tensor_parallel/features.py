"""What sets one call of a block apart from those that its check has seen."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_sharded.forwards import call_features
from lightning_sharded.tensor_parallel.plan import Block, Source, parent_of
from lightning_sharded.tensor_parallel.probe import Call
from lightning_sharded.tensor_parallel.region import is_hugging_face


def is_unknown_code(module: nn.Module, block: Block) -> bool:
    """Nobody has said that this block can be split, and nothing guards its activations."""
    is_guess = block.source is Source.DATAFLOW and not block.fitting.is_guarded
    return is_guess and not is_hugging_face(module)


def switches_of(module: nn.Module, block: Block) -> Iterator[tuple[str, str, Any]]:
    """The attributes that may choose a branch, as (path, name, value)."""
    for path in sorted({"", *map(parent_of, block.styles)}):
        for name, value in vars(module.get_submodule(path)).items():
            if isinstance(value, bool | str) and name != "training":
                yield path, name, value


def features_of(module: nn.Module, block: Block, call: Call) -> frozenset[object]:
    features = call_features(call.args, call.kwargs)
    if not is_unknown_code(module, block):
        return features
    given = frozenset(
        (key, value if isinstance(value, bool | str) else value is None)
        for key, value in (*enumerate(call.args), *call.kwargs.items())
    )
    return features | given | frozenset(switches_of(module, block))
