"""What the parts of a stream are, and how one is opened. This is the case of a plain iterable."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

Plan = dict[str, Any]


class Opened(NamedTuple):
    """A part that is being read."""

    samples: Iterator[Any]
    state: Callable[[], Any]  # returns its own state, or None if it has none


class Source:
    """A dataset that we cannot divide. What one worker gets from it is one part.

    Args:
        dataset: An `IterableDataset`, or a loader whose batches then count as samples.
    """

    is_divisible = False
    divides_itself = False  # whether it is known to, so that we may in its place
    keeps_state = True  # whether it is the user's own object that is read, and not a copy
    why_whole: str | None = None  # for a kind of dataset that is divisible as a rule
    seed = 0  # of the order of the parts. All ranks take the first one's.

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def identity(self) -> Hashable:
        """Return what is equal on two ranks if their datasets are. Only a divisible one has it."""
        raise NotImplementedError

    def plan(self, epoch: int, readers: int, batch_size: int) -> Plan:
        """Return the choices that must stay the same until the pass ends, in plain types."""
        own = getattr(self.dataset, "epoch", None)
        return {"epoch": own} if hasattr(self.dataset, "set_epoch") and type(own) is int else {}

    def take_up(self, plan: Plan) -> None:
        """Prepare for a pass that a checkpoint interrupted.

        Lightning does not repeat `on_train_epoch_start`, in which users set a dataset's epoch.
        """
        if "epoch" in plan and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(plan["epoch"])

    def parts(self, plan: Plan) -> list[str]:
        """Return the names of a divisible dataset's parts, in the order of this pass."""
        raise NotImplementedError

    def sizes(self, plan: Plan) -> list[int]:
        """Return the samples of each part of a divisible dataset that has a length."""
        raise NotImplementedError

    def first_state(self) -> Any:
        """Return a state for `open` from before a pass, or None. It may be an outdated one."""
        try:
            return (self.dataset.state_dict(), None) if has_state(self.dataset) else None
        except AttributeError:  # Its `__iter__` has yet to set the attributes.
            return None

    def open(self, part: str | None, plan: Plan, index: int, state: Any) -> Opened:
        """Start to read a part, or with None all that this worker gets.

        Args:
            index: The number of samples that had been read when `state` was taken.
            state: What `Opened.state` returned, or None to start at the beginning.
        """
        of_dataset, of_iterator = state or (None, None)
        if of_dataset is not None:
            self.dataset.load_state_dict(of_dataset)
        samples: Any = iter(self.dataset)
        if of_iterator is not None:
            samples.load_state_dict(of_iterator)
        holders: Any = self.dataset, None if samples is self.dataset else samples
        getters = [holder.state_dict if has_state(holder) else None for holder in holders]

        def current() -> Any:
            return tuple(get and get() for get in getters) if any(getters) else None

        return Opened(samples, current)


def has_state(holder: Any) -> bool:
    """Whether it has `load_state_dict`, and a `state_dict` that needs no arguments."""
    if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
        return False
    try:
        inspect.signature(holder.state_dict).bind()
    except TypeError:
        return False
    return True
