"""Reading and writing the sharded tensors of one model.

Three rules make a read right on any subset of the ranks:

1. A barrier comes before each write, so none changes a shard that another has yet to read.
2. A tensor that all ranks hold has a key. A rank keeps its part until the next barrier, even if
   its own code has dropped the tensor.
3. A new tensor has a recipe, of sharded tensors and numbers alone. At the next barrier it gets a
   key if all ranks have the same recipe, and is otherwise made whole on those that have made it.
"""

import contextlib
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.lockstep.side_channel import SideChannel
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.whole.mirrors import Mirrors
from lightning_sharded.tensors.whole.norms import Norms, combined, norm_of, terms_of
from lightning_sharded.tensors.whole.parts import Owner, Part, Recipe
from lightning_sharded.tensors.whole.reads import POSITION_BITS, Published, Reads

DIVIDED_BY_RANK = (
    "The ranks work on different weights in the optimizer's step, as an optimizer does that "
    "divides its work by rank. Use its version for a single device: sharded2d divides the work "
    "by itself."
)


class Values(Part):
    """The values behind a proxy. Its aliases and views share them, as they do a storage."""

    key: int | None = None  # by which all ranks know it
    recipe: Recipe | None = None  # for as long as it has no key
    owner: Owner | None = None
    # Other code has taken the shard by DTensor's private name, and may write to it.
    is_lent = False
    is_shared = False  # as a weight is. A copy of one may become each rank's own instead.

    def __init__(
        self,
        access: "ShardAccess",
        sharding: Sharding,
        local: Tensor,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(sharding, local, device)
        self.access = access

    def become_whole(self, whole: Tensor) -> None:
        """Hold `whole` in place of a shard, since other ranks may not have this tensor."""
        self.sharding, self.local = Sharding.whole(self.access.mesh, whole.shape), whole
        self.key = self.recipe = None
        self.is_shared = False

    def expose(self) -> None:
        """Note that from now on a shard may change with no barrier before it."""
        self.is_exposed = True
        self.access.forget_latest()

    def __del__(self) -> None:
        if self.key is not None:
            self.access.dropped.append(self.key)


class ShardAccess:
    """What the proxies of one model share. Its methods say which of them all ranks must call."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep, channel: SideChannel) -> None:
        self.mesh, self.lockstep = mesh, lockstep
        self.mirrors = Mirrors[Values](self)
        self.dropped: list[int] = []  # keys, since the last barrier
        self.reads = 0
        # In `optimizer.step` all ranks run the same code, so only a read needs a barrier.
        self.in_spmd_region = False
        self._is_after_barrier = False  # See `after_barrier`.
        # After `autograd.grad` of a weight, which gives each rank the gradient of its own batch.
        self.has_local_gradients = False
        self.samples = 1  # in this rank's batch
        self.may_have_sampled = True  # random numbers in this step, other than for dropout
        self._rounds = Reads(mesh, lockstep, channel)
        self.deferred = self._rounds.deferred
        self._norms = Norms(mesh, self._rounds)
        self._by_key: weakref.WeakValueDictionary[int, Values] = weakref.WeakValueDictionary()
        self._new: list[weakref.ref[Values]] = []
        self._written = 0  # a checksum of the keys that were written since `spmd_region` began
        self._latest: tuple[int, Tensor] | None = None  # with the number of its values
        weakref.finalize(self, self._rounds.published.clear)

    def finish(self, key: int) -> None:
        """Finish this mean on all ranks, if it is `deferred`. Any rank may call it alone."""
        if key in self.deferred:
            self._rounds.finish(key)

    def whole(self, values: Values) -> Tensor:
        """Return the whole tensor, which the caller must not write to.

        Any rank may call it alone.
        """
        self.reads += 1
        if self.mirrors.applies_to(values):
            return self.mirrors.of(values).contiguous()
        if values.is_whole:
            return values.local.to(values.device)
        self.mirrors.drop_unused()
        return self.from_shards(values)

    def from_shards(self, values: Values) -> Tensor:
        """As `whole`, but past any mirror."""
        if self._latest is not None and self._latest[0] == values.number:
            return self._latest[1]
        self._latest = None
        with torch.no_grad(), torch.inference_mode(False):
            whole = self._fetch(values).to(values.device)
        self.remember(values, whole)
        return whole

    def _fetch(self, values: Values) -> Tensor:
        if not self.in_spmd_region:
            if values.owner is not None and (gathered := values.owner.gathered()) is not None:
                return gathered.clone()
            if values.key is not None:
                whole = self._rounds.read(values.key, values.is_exposed)
                assert whole is not None
                return whole
            if values.recipe is not None and values.recipe.is_valid and not values.is_exposed:
                return values.recipe.make()
        local = values.local
        if not self.in_spmd_region:
            self.lockstep.barrier(Label.READ)
        elif not self.lockstep.barrier(Label.READ, hash((values.key or 0, self._written)) % 2**31):
            raise RuntimeError(DIVIDED_BY_RANK)
        return values.sharding.gather(local, self.mesh)

    def remember(self, values: Values, whole: Tensor) -> None:
        """Keep the whole tensor for the next read alone, as in a loop over a weight's rows."""
        self._latest = None if values.is_exposed or self.in_spmd_region else (values.number, whole)

    def realign(self) -> None:
        """Count writes alike again, after an error has stopped the ranks at different places."""
        self._rounds.progress = extremes(self._rounds.progress, self.mesh.world.control)[1]

    def forget_latest(self) -> None:
        """Drop what `remember` has kept, and the norms."""
        self._latest = None
        self._norms.forget()

    def norm(self, values: Values, order: float) -> Tensor:
        """Return the norm in float64. If all ranks ask, as in `clip_grad_norm_`, none gathers."""
        if self.in_spmd_region and not values.is_whole:
            self.lockstep.barrier(Label.NORM)
            return combined(
                terms_of([values.local], order, self.mesh)[:, 0], values.sharding, order
            )
        if values.key is None or values.is_whole or self.mirrors.applies_to(values):
            return norm_of(self.whole(values), order)
        self.reads += 1
        if values.is_lent:
            self._norms.forget()
        return self._norms.of(values.key, order, values.is_exposed)

    def recipe_of(self, values: Values) -> Recipe | None:
        """Return how to get the present values again before the next barrier, or None."""
        if self.in_spmd_region or values.is_exposed:
            return None
        if self.mirrors.applies_to(values) and values.key is None:
            return None
        if values.key is None:
            return values.recipe
        return Recipe(lambda: self.from_shards(values), (values,), (str(values.key),))

    def derive(
        self, source: Values, local: Tensor, device: torch.device, recipe: Recipe | None
    ) -> Values:
        """Return new values that are sharded as `source` is, and act on `device`."""
        values = Values(self, source.sharding, local, device)
        if not (values.is_whole or self.in_spmd_region):
            values.recipe = recipe
            self._new.append(weakref.ref(values))
        return values

    def publish(self, tensors: Iterable[Values | None], are_copies: bool = False) -> None:
        """Let any rank read these. All ranks must call it, with the same tensors in one order.

        Unless they are copies, they stay equal on all ranks from then on.
        """
        prefix = self._rounds.progress << POSITION_BITS
        for position, values in enumerate(tensors):
            if values is not None and not are_copies:
                values.is_shared = True
            if values is not None and values.key is None and not values.is_whole:
                values.key, values.recipe = prefix | position, None
                self._by_key[values.key] = values
                self._rounds.published[values.key] = Published(values.local, values.sharding)
        self._rounds.note_write()

    def make_own(self, values: Values) -> None:
        """Hold a copy whole from now on. If it has a key, all ranks must call this."""
        if not values.is_whole:
            whole = self.whole(values).clone()
            if values.key is not None:
                del self._by_key[values.key]
                self.dropped.append(values.key)
            values.become_whole(whole)
            self._latest = None

    def relocate(self, values: Values, local: Tensor) -> None:
        """Keep the same values in other storage. Only between a barrier and `end_write`."""
        values.local = local
        if values.key is not None:
            self._rounds.published[values.key] = Published(local, values.sharding)

    def barrier(self, label: str, value: int = 0) -> bool:
        """Wait for all ranks, ahead of a write. It is otherwise as `Lockstep.barrier`."""
        if self._is_after_barrier:
            self._rounds.note_barrier()
            return True
        self.mirrors.absorb()
        new = [values for reference in self._new if (values := reference()) is not None]
        new = [values for values in new if values.key is None and not values.is_whole]
        histories = [(v.recipe and v.recipe.history, v.is_shared, *v.sharding.shape) for v in new]
        dropped = sorted(self.dropped)
        fingerprint = zlib.crc32(repr((histories, dropped)).encode(), value)
        agreed = self.lockstep.barrier(label, fingerprint)
        if not agreed:
            new, dropped = self._reconcile(new, histories, dropped)
        self._new, self._latest = [], None
        for key in dropped:
            self._rounds.published.pop(key, None)
        self.dropped[:] = [key for key in self.dropped if key in self._rounds.published]
        self._rounds.note_barrier()
        self.publish(new, are_copies=True)
        self.mirrors.unpin()
        return agreed

    def _reconcile(
        self, new: list[Values], histories: Sequence[object], dropped: list[int]
    ) -> tuple[list[Values], list[int]]:
        """Make whole what only some ranks hold. Returns what all have made, and any has dropped."""
        by_history: dict[object, list[Values]] = {}
        for values, history in zip(new, histories, strict=True):
            by_history.setdefault(history, []).append(values)
        counts = {history: len(copies) for history, copies in by_history.items()}
        everyones_counts, everyones_dropped = zip(
            *gather_objects((counts, dropped), self.mesh.world.control), strict=True
        )
        # If one rank has more equal copies than another, nothing says which belong together.
        shared = [
            values
            for history, count in everyones_counts[0].items()
            if all(theirs.get(history) == count for theirs in everyones_counts)
            for values in by_history.pop(history)
        ]
        if any(all(history in theirs for theirs in everyones_counts) for history in by_history):
            warn_on_first_rank(
                "Some ranks have made more copies of a weight than others, so all those copies are "
                "kept whole on each rank. To keep them sharded, make the same copies on all ranks.",
                SlowPathWarning,
            )
        dropped = sorted(set().union(*everyones_dropped))
        alone = [values for own in by_history.values() for values in own if _has_recipe(values)]
        alone += [self._by_key.pop(key) for key in dropped if key in self._by_key]
        wholes = [self.whole(values).clone() for values in alone]
        self.lockstep.barrier(Label.COMPARISON_END)
        for values, whole in zip(alone, wholes, strict=True):
            values.become_whole(whole)
        return shared, dropped

    def end_write(self, made: Iterable[Values | None] = ()) -> None:
        """End the write that `barrier` began, on all ranks.

        `made` are new tensors, as for `publish`.
        """
        self._latest = None
        self.publish(made)
        self.mirrors.absorb()
        self.mirrors.refresh()

    @contextlib.contextmanager
    def writing(self, targets: Sequence[Values], label: str = Label.WRITE) -> Iterator[None]:
        """Surround a write to the targets' shards. All ranks must, unless the targets are whole."""
        owners = [values.owner for values in targets if values.owner is not None]
        needs_barrier = not (self.in_spmd_region or all(values.is_whole for values in targets))
        if needs_barrier:
            self.barrier(label)
        else:
            self.mirrors.absorb(targets)
            self._written += sum(v.key**2 for v in targets if v.key and not v.is_whole)
        for owner in owners:
            owner.before_write()
        try:
            yield
        finally:
            self.forget_latest()
            for owner in owners:
                owner.after_write()
        if needs_barrier:
            self._rounds.note_write()
        self.mirrors.refresh(targets)

    @contextlib.contextmanager
    def spmd_region(self, label: str) -> Iterator[None]:
        """Surround code that all ranks run alike. Follow it with `end_write`."""
        self.barrier(label)
        with self.mirrors.suspended():
            self.in_spmd_region, self._written = True, 0
            try:
                yield
                self.mirrors.absorb()
            finally:
                self.in_spmd_region = False

    @contextlib.contextmanager
    def after_barrier(self) -> Iterator[None]:
        """Surround a write that follows a barrier at once, with no read in between."""
        before, self._is_after_barrier = self._is_after_barrier, True
        try:
            yield
        finally:
            self._is_after_barrier = before


def _has_recipe(values: Values) -> bool:
    return values.recipe is not None and values.recipe.is_valid and not values.is_exposed
