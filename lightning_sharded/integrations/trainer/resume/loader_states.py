"""The states of stateful loaders, as they were after the last batch that was trained on.

Lightning reads a loader with no length one batch ahead, and a resume would skip that batch.
"""

import copy
from typing import Any

from lightning.pytorch import Trainer

from lightning_sharded.data.stream.holders import STREAM_KEY, is_ours
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.tensors.upstream import tree_leaves

# Lightning matches states to loaders by their order. `streams.py` has this one's position.
_ELSEWHERE: dict[str, Any] = {STREAM_KEY: []}


class LoaderStates:
    """Follows one `fit`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.before_fetch: list[Any] = []  # At first, the states that the fit resumes from.
        self._final: list[Any] | None = None

    def _live(self) -> list[Any]:
        loaders = tree_leaves(self._trainer.train_dataloader)
        stateful = [loader for loader in loaders if hasattr(loader.original, "load_state_dict")]
        return [_ELSEWHERE if loader.tracker else loader.state_dict() for loader in stateful]

    def note_states(self) -> None:
        """Call it before each fetch of a training batch."""
        if upstream.fetches_ahead(self._trainer):
            self.before_fetch = copy.deepcopy(self._live())  # A dataset may go on editing its own.

    def end(self) -> None:
        """Keep the states, since Lightning resets the loaders and a save may still follow."""
        self._final = self.to_save(self._live())

    def to_save(self, live: list[Any]) -> list[Any]:
        """Return the states that a checkpoint should have, where Lightning has found `live`."""
        states = self.before_fetch if upstream.has_fetched_ahead(self._trainer) else live
        states = [
            _ELSEWHERE if is_ours(state) else state for state in self._final or states if state
        ]
        return [] if all(map(is_ours, states)) else states
