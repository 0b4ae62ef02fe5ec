"""A progress bar that shows only once its work has taken a few seconds."""

from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

QUIET_SECONDS = 5.0


class _Tqdm(tqdm):
    monitor_interval = 0  # or it would leave a thread behind


def progress_bar(description: str, total: int, is_shown: bool = True, unit: str = "B") -> Any:
    """Return a tqdm bar, to use as a context."""
    options = {"unit": unit, "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
    return _Tqdm(desc=description, total=total, disable=not is_shown, **options)
