"""What a checkpoint notes of the frozen weights that `save_frozen=False` has left out of it.

docs/reference/checkpoint-format.md lists the fields.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.upstream import tensor_without_storage

FROZEN = "frozen"


class FrozenWeight(NamedTuple):
    """One weight that was left out."""

    names: dict[str, int]  # each with its position in the state_dict; a tied weight has several
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int

    @property
    def name(self) -> str:
        """The first of its names."""
        return next(iter(self.names))

    def as_note(self) -> dict[str, Any]:
        """Return it as builtin values, which load on a machine that lacks this package."""
        dtype = str(self.dtype).removeprefix("torch.")
        return dict(zip(self._fields, self, strict=True)) | {"dtype": dtype}

    def require_same(self, name: str, own: Tensor, checksum: int) -> None:
        """Raise a CheckpointError unless the model's weight, which has this checksum, is this."""
        if own.shape != self.shape or checksum != self.checksum:
            raise CheckpointError(
                f"The checkpoint was saved with save_frozen=False and leaves out {name} "
                f"({self.dtype}, {self.shape}), and the model's is not the same. Build a new model "
                "from the same pretrained weights, with the seed, precision and quantization of "
                "the run that saved it."
            )


class LeftOut(LazyTensor):
    """Stands in a `state_dict` for such a weight, so that code may rename or remove it as usual."""

    weight: FrozenWeight

    @staticmethod
    def __new__(cls, weight: FrozenWeight):  # type: ignore[no-untyped-def]
        """Make a tensor with the weight's shape and dtype."""
        tensor = tensor_without_storage(cls, weight.shape, weight.dtype)
        tensor.weight = weight
        return tensor

    @override
    def materialize(self) -> Tensor:
        raise CheckpointError(
            f"The checkpoint has no values for {self.weight.name}, since it was saved with "
            "save_frozen=False. Read that weight from the model."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.compute(func, args, kwargs or {})


def without_left_out(state: Any) -> Any:
    """Return a `state_dict` with only the weights that have values, and all else as it is."""
    if isinstance(state, dict) and any(isinstance(value, LeftOut) for value in state.values()):
        return {name: value for name, value in state.items() if not isinstance(value, LeftOut)}
    return state


def frozen_weights(checkpoint: dict[str, Any]) -> list[FrozenWeight]:
    """Return the weights that were left out of the checkpoint."""
    return [
        FrozenWeight(n["names"], tuple(n["shape"]), getattr(torch, n["dtype"]), n["checksum"])
        for n in checkpoint.get(OWN_KEY, {}).get(FROZEN, {}).get("weights", ())
    ]


def put_back(checkpoint: dict[str, Any], value_of: Callable[[FrozenWeight], Tensor]) -> None:
    """Give the `state_dict` a value for each weight that was left out, and drop the note of them.

    Each gets its old position, by which optimizer state may be matched.
    """
    if not (weights := frozen_weights(checkpoint)):
        return
    state = checkpoint["state_dict"]
    returning: dict[int, tuple[str, Tensor]] = {}
    for weight in weights:
        value = value_of(weight)
        returning |= {at: (name, value) for name, at in weight.names.items() if name not in state}
    items = list(state.items())
    for position in sorted(returning):
        items.insert(position, returning[position])
    state.clear()  # In place, which keeps its _metadata.
    state.update(items)
    del checkpoint[OWN_KEY][FROZEN]
