"""Writes to sharded tensors that wait for the results of a job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_sharded.optim.dealing.jobs import Pending
from lightning_sharded.tensors.upstream import tree_leaves, tree_map_only
from lightning_sharded.tensors.whole.values import Values


class Awaiting(Values):
    """The class that values have while a write waits. Any use of their shard brings it about."""

    settle: Callable[[], None]

    @property
    def local(self) -> Tensor:
        """This rank's shard, with all writes made. A collective."""
        self.settle()
        shard: Tensor = vars(self)["local"]
        return shard

    @local.setter
    def local(self, shard: Tensor) -> None:
        self.settle()
        vars(self)["local"] = shard


class Write(NamedTuple):
    """An elementwise operation in place. Its other tensors are scalars, or have its shape."""

    values: Values
    operation: Any
    args: tuple[Any, ...]  # after the first
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Pending]:
        """Those that a job computes."""
        return [t for t in tree_leaves((self.args, self.kwargs)) if isinstance(t, Pending)]

    def hold(self, settle: Callable[[], None]) -> None:
        """Have any use of the target call `settle` first."""
        vars(self.values)["settle"] = settle
        self.values.__class__ = Awaiting

    def release(self) -> None:
        """Undo `hold`."""
        vars(self.values).pop("settle", None)
        self.values.__class__ = Values

    def make(self, shards: list[Tensor]) -> None:
        """Write, given this rank's shards of the `operands`."""
        local, remaining = self.values.local, iter(shards)

        def own(tensor: Tensor) -> Tensor:
            return (next(remaining) if isinstance(tensor, Pending) else tensor).to(local.device)

        args, kwargs = tree_map_only(Tensor, own, (self.args, self.kwargs))
        with self.values.access.writing([self.values]):
            self.operation(local, *args, **kwargs)
