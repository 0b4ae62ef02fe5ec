"""Where a run stands in its data."""

from dataclasses import dataclass, field


@dataclass
class Position:
    """Part of the checkpoint format."""

    epoch: int
    exhausted: bool  # no batch of the epoch is left
    finished: bool  # nor are its closing hooks
    dp: int
    batch_size: int | None
    accumulate: int
    # These three are None for a loader that we cannot steer.
    seen: int | None = None  # samples of this epoch, over all ranks
    samples: int | None = None
    seed: int | None = None
    regular: bool = True  # whether the epoch's batches are those of an uninterrupted run
    plateau: dict[int, float] = field(default_factory=dict)  # scheduler steps that are due

    @property
    def global_batch(self) -> int | None:
        """The samples in one optimizer step, or None if the batch size is unknown."""
        return self.batch_size and self.batch_size * self.dp * self.accumulate
