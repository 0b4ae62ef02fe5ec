"""Operations that are noted on all ranks, and later computed on one."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.optim.dealing.arguments import replacing, tensors_in
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.upstream import (
    as_plain_tensors,
    called_name,
)
from lightning_sharded.tensors.whole.upstream import tensor_like


class Pending(LazyTensor):
    """The result of a noted operation. Once computed, its job's rank has its `value`."""

    like: Tensor  # on the meta device
    job: "Job"
    number: int  # the same on all ranks
    dealer: Any
    value: Tensor | None = None

    @staticmethod
    def of(like: Tensor, job: "Job", dealer: Any) -> "Pending":
        """Return a new tensor of the job, with the shape, strides and dtype of `like`."""
        pending = tensor_like(Pending, like, dealer.device)
        pending.like, pending.job, pending.dealer = like, job, dealer
        pending.number = next(dealer.numbers)
        job.tensors[pending.number] = pending
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if called_name(func) in _NEED_MEMORY:
            return cls.compute(func, args, kwargs or {})
        if any(kind is not Pending and issubclass(kind, LazyTensor) for kind in types):
            if called_name(func) in ("data", "grad"):  # an assignment to a proxy's
                return cls.compute(func, args, kwargs or {})
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = next(t for t in tensors_in(args, kwargs or {}) if isinstance(t, Pending))
        with as_plain_tensors():
            return first.dealer.dispatch(func, args, kwargs or {})

    @override
    def materialize(self) -> Tensor:
        self.dealer.share_all()
        assert self.value is not None
        return self.value

    def full_tensor(self) -> Tensor:
        """Return the values, for code that takes this tensor for a DTensor."""
        return self.materialize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)


_NEED_MEMORY = frozenset(
    "numpy tolist data_ptr untyped_storage __array__ __dlpack__ __repr__ __format__ "
    "__deepcopy__".split()
)


class Input(NamedTuple):
    """A copy of this rank's shard of a tensor that a job reads, and the whole of it."""

    shard: Tensor
    sharding: Sharding
    whole: Pending


class Noted(NamedTuple):
    """An operation, and the tensors that stand for its results."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Pending]

    def compute(self) -> None:
        """Give the results their values, from those of the arguments."""
        args, kwargs = replacing(Pending, lambda p: p.value, self.args, self.kwargs)
        values = tensors_in((self.operation(*args, **kwargs),), {})
        for result, value in zip(self.results, values, strict=False):
            if not self.operation.is_view and value.stride() != result.like.stride():
                # Views that were noted since count on the strides that the meta device gave.
                laid_out = value.new_empty_strided(value.shape, result.like.stride())
                value = laid_out.copy_(value)
            result.value = value


@dataclass(eq=False)
class Job:
    """All that follows from some inputs, up to the writes to sharded tensors."""

    inputs: list[Input] = field(default_factory=list)
    noted: list[Noted] = field(default_factory=list)
    tensors: weakref.WeakValueDictionary[int, Pending] = field(
        default_factory=weakref.WeakValueDictionary
    )
    cost: int = 1  # the multiplications of its matrix products
    rank: int | None = None  # once it is dealt

    def absorb(self, other: "Job") -> None:
        """Take over a job whose results meet this one's."""
        self.inputs += other.inputs
        self.noted += other.noted
        self.cost += other.cost
        for number, pending in other.tensors.items():
            pending.job, self.tensors[number] = self, pending

    @torch.no_grad()
    def compute(self) -> None:
        """Run the operations, once the inputs have values. Each result lives only while needed."""
        self.inputs = []
        self.noted.reverse()
        while self.noted:
            self.noted.pop().compute()
