"""The base of our tensor classes, and the operations that need no values."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_sharded.tensors.upstream import (
    VERSION_ATTRIBUTE,
    as_plain_tensors,
    called_name,
    is_refused_pointer,
    tree_map_only,
)

METADATA = frozenset(
    (
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"),
        *("dtype", "element_size", "is_floating_point", "is_complex"),
        *("device", "get_device", "is_cpu", "is_cuda", "is_meta"),
        *("layout", "is_nested", "is_sparse", "is_quantized"),
        *("requires_grad", "grad_fn", "is_leaf", VERSION_ATTRIBUTE),
    )
)


class LazyTensor(Tensor):
    """Has the shape and dtype of a whole tensor, and gets its values only when code needs them.

    | Subclass       | Its values are                    |
    |----------------|-----------------------------------|
    | `Proxy`        | in the shards of several ranks    |
    | `SplitTensor`  | in the parts of the peers         |
    | `Logits`       | a product that is not computed    |
    | `StoredTensor` | on disk                           |
    | `Deferred`     | not made yet                      |
    | `Pending`      | in a file that is being loaded    |

    A subclass implements `materialize`. It may override `compute` to do some operations without
    that, or `__torch_function__` itself where the cost of each call counts.
    """

    has_own_weights = False  # If so, its backward needs none of the layer that returned it.

    def materialize(self) -> Tensor:
        """Return the whole tensor as a plain one, through which gradients flow back."""
        raise NotImplementedError

    @override
    def as_subclass(self, cls: Any) -> Any:
        return self.materialize().as_subclass(cls)

    def local_activation(self) -> Tensor | None:
        """Return the plain tensor that this rank has computed for it, if it is an activation."""
        return None

    @classmethod
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation that needs values. Arguments of other classes get their own turn."""
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if called_name(func) not in METADATA:
            return cls.compute(func, args, kwargs or {})
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))


def explain_refused_pointer(error: BaseException) -> None:
    """Add the cause and the fix to torch's error for C++ code that reads a `LazyTensor`."""
    if is_refused_pointer(error) and not hasattr(error, "__notes__"):
        error.add_note(
            "A C++ extension has asked for the memory of a sharded weight or a split activation, "
            "which no rank holds whole. Pass it `x.as_subclass(torch.Tensor)`, a gathered copy. "
            "If it is an optimizer's kernel, use one of torch's optimizers, or DeepSpeed's "
            "FusedAdam itself and no subclass."
        )


def materialized(tensor: Tensor) -> Tensor:
    """Return a plain whole tensor for a tensor of any class. It may be a collective."""
    if isinstance(tensor, LazyTensor):
        return tensor.materialize()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
