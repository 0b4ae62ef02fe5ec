"""Noticing that a run needs `loss_weight`."""

from typing import Any

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.optim.loss_weights import IGNORED_LABEL, labels_of

WATCHED_BATCHES = 8  # Each makes the host wait for the device.
_NO_LABELS = -1


class LabelCountWatch:
    """Compares the first batches of a run, among the ranks and within an accumulation window."""

    def __init__(self, mesh: Mesh) -> None:
        self._ranks, self._left = mesh.distinct_batches, WATCHED_BATCHES
        self._own: int | None = None
        self._in_window: set[int] = set()

    def begin_batch(self, batch: Any) -> None:
        """Count the labels, if they are those of tokens."""
        if not self._left:
            return
        labels, self._own = labels_of(batch), _NO_LABELS
        if labels is not None and labels.ndim > 1 and not labels.is_floating_point():
            self._own = int((labels != IGNORED_LABEL).sum())

    def compare(self) -> None:
        """Warn if the counts differ. A collective, for the start of a backward pass."""
        if not self._left:
            return
        own, self._own = _NO_LABELS if self._own is None else self._own, None
        counts = extremes(own, self._ranks.control) if self._ranks.size > 1 else (own, own)
        self._in_window.update(counts)
        self._left = 0 if _NO_LABELS in counts else self._left - 1
        if _NO_LABELS not in counts and len(self._in_window) > 1:
            self._left = 0
            warn_on_first_rank(
                f"Batches of one update have from {min(self._in_window)} to {max(self._in_window)} "
                "labels. If the loss is a mean over them, the update is not that of one device on "
                'one batch. Set loss_weight="causal_lm", or a function that counts them.'
            )

    def end_window(self) -> None:
        """Note that an optimizer has stepped."""
        self._in_window.clear()
