"""Asking storage again, since its errors and its stale answers often pass."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from lightning_sharded.init.errors import CheckpointError

T = TypeVar("T")
log = logging.getLogger(__name__)
PAUSES = (0.5, 1.5, 4.0)  # in seconds
_LASTING = (CheckpointError, PermissionError, FileNotFoundError, IsADirectoryError)


def with_retries(look: Callable[[], T], passing: type[Exception] = Exception) -> T:
    """Return the result of `look`, which must be safe to repeat. Its last error is raised.

    Args:
        passing: The errors that may pass. The clients of object stores have classes of their own.
    """
    for pause in PAUSES:
        try:
            return look()
        except _LASTING:
            raise
        except passing as error:
            log.warning(f"Storage failed, so it is asked again in {pause} s: {error}")
            time.sleep(pause)
    return look()


def becomes_true(look: Callable[[], bool]) -> bool:
    """Whether `look` returns True at once or within a few seconds."""
    for pause in PAUSES:
        if look():
            return True
        time.sleep(pause)
    return look()
