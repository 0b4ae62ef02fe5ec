"""Telling an optimizer that orthogonalizes its updates, and dealing that work among the ranks."""

import contextlib
import sys
import weakref
from collections.abc import Iterator

from torch.optim import Optimizer

from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.optim.dealing.dealer import Dealer
from lightning_sharded.optim.dealing.jobs import Pending
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.tensors.upstream import tree_leaves, tree_map_only
from lightning_sharded.tensors.whole.proxies import values_of

MARKS = ("muon", "ns_steps")
_not_dealt: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def is_muon(optimizer: Optimizer) -> bool:
    """Whether it, or an optimizer that it holds, goes by that name. This only decides the speed."""
    attributes = [v for name, v in vars(optimizer).items() if name not in ("state", "param_groups")]
    held = [value for value in tree_leaves(attributes) if isinstance(value, Optimizer)]
    names = [kind.__name__ for each in (optimizer, *held) for kind in type(each).__mro__]
    for group in optimizer.param_groups:
        names += [*group, *(value for value in group.values() if isinstance(value, str))]
    return any(mark in str(name).lower() for name in names for mark in MARKS)


def _knows_dtensors(optimizer: Optimizer) -> bool:
    return hasattr(sys.modules.get(type(optimizer).__module__), "DTensor")


@contextlib.contextmanager
def dealing_matrices(optimizer: Optimizer) -> Iterator[None]:
    """Surround a stretch of any optimizer's own code. For Muon, its matrix work is dealt."""
    sharded = (values for p in parameters_of(optimizer) if (values := values_of(p)) is not None)
    first = next(sharded, None)
    is_shared = first is not None and first.access.mesh.world.size > 1
    if first is None or not is_shared or optimizer in _not_dealt or not is_muon(optimizer):
        yield
        return
    dealer = Dealer(first.access, starts_at_casts=not _knows_dtensors(optimizer))
    with dealer.dealing():
        yield
    if not dealer.has_shared:
        return
    for state in (state for state in optimizer.state.values() if isinstance(state, dict)):
        state.update(tree_map_only(Pending, Pending.materialize, dict(state)))
    _not_dealt.add(optimizer)
    warn_on_first_rank(
        f"{type(optimizer).__name__} needs the results of its matrix products on all ranks, so "
        "each rank computes them all. That is right, but slower. To divide them among the ranks, "
        "use them only to update a weight in place, as in `p.add_(update, alpha=-lr)`."
    )
