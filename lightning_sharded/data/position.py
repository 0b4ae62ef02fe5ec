"""Where a run stands in its data."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor


@dataclass
class Order:
    """How a loader's epoch was drawn. Part of the checkpoint format."""

    seed: int
    shuffled: bool  # by us, with that seed
    generator: Tensor | None  # the state of the sampler's own, from which the next draw starts
    batches: int | None  # global ones, in an epoch


@dataclass
class Position:
    """Part of the checkpoint format."""

    epoch: int
    exhausted: bool  # no batch of the epoch is left
    finished: bool  # nor are its closing hooks
    dp: int
    batch_size: int | None
    accumulate: int
    # These three are None unless there is one loader, with our sampler.
    seen: int | None = None  # items of this epoch, over all ranks
    samples: int | None = None
    seed: int | None = None
    # For each loader with our sampler, the fields of an `Order`. Release 0.4.0 saved none.
    orders: list[dict[str, Any] | None] | None = None
    plateau: dict[int, float] = field(default_factory=dict)  # scheduler steps that are due
    global_batch_size: int | None = None  # the strategy's argument

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        """Return the position that a checkpoint of any release has."""
        return cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})

    def order_of(self, loader: int, seed: int) -> Order | None:
        """Return the order of the loader with this index. `seed` is that of the present run."""
        if self.orders is None:  # Up to release 0.4.0, every training loader was shuffled.
            return Order(seed if self.seed is None else self.seed, True, None, None)
        saved = self.orders[loader] if loader < len(self.orders) else None
        return None if saved is None else Order(**saved)

    @property
    def global_batch(self) -> int | None:
        """The samples in one optimizer step, or None if the batch size is unknown."""
        return self.batch_size and self.batch_size * self.dp * self.accumulate
