"""The private names of Lightning's fit loop that `global_batch_size` uses. Each has a test."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader


@contextlib.contextmanager
def wrapping(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Return a context in which this object's method calls `around(method, *arguments)`."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = partial(around, getattr(owner, name))
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def before_loaders_start(
    trainer: Trainer, action: Callable[[CombinedLoader], None]
) -> contextlib.AbstractContextManager[None]:
    """Call `action` on each new set of training loaders, before its batches are counted."""
    loop: Any = trainer.fit_loop

    def around(load_states: Callable[[], None]) -> None:
        action(loop._combined_loader)
        load_states()

    return wrapping(loop, "_load_combined_loader_states", around)


def around_choice_to_validate(
    trainer: Trainer, around: Callable[..., bool]
) -> contextlib.AbstractContextManager[None]:
    """Validate after a batch if `around(lightnings_choice, fetcher)` says so."""
    return wrapping(trainer.fit_loop.epoch_loop, "_should_check_val_fx", around)


def is_inside_window(trainer: Trainer) -> bool:
    """Whether the current training batch ends with no optimizer step."""
    return trainer.fit_loop.epoch_loop._should_accumulate()
