"""Sizes, bytes and durations as people type them, in YAML or in Python."""

import math
import re
from datetime import timedelta
from typing import Any

_QUANTITY = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d)")
_BYTES = {
    **{"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12},
    **{"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
}
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
LONGEST_TIMEOUT = timedelta(days=3650)


def spelled(value: Any) -> Any:
    """Return "auto" or an int for a string that means one, and any other value as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text.isdecimal():
        return int(text)
    return text if text == "auto" else value


def parse_bytes(name: str, value: object) -> int:
    """Return the bytes that 2e9, "2GB" or "1.5 GiB" mean, or raise a ValueError."""
    count = _in_units(value, _BYTES)
    if count is None:
        raise ValueError(
            f"{name}={value!r} is not a number of bytes. Use one from 0 up, such as 2e9, "
            '"2GB" or "2GiB".'
        )
    return round(count)


def bytes_rounded_up(count: float) -> str:
    """Return text for `parse_bytes` that means at least so many bytes, with three digits."""
    step = 10 ** max(len(str(int(count))) - 3, 0)
    rounded = math.ceil(count / step) * step
    unit = next((unit for unit in ("gb", "mb", "kb") if rounded >= _BYTES[unit]), "b")
    return f"{rounded / _BYTES[unit]:g}{unit.upper()}"


def parse_timeout(value: object) -> timedelta | None:
    """Return the time that 600, "10min" or "0:10:00" mean, or raise a ValueError."""
    if isinstance(value, timedelta | None):
        return value
    if clock := _CLOCK.fullmatch(str(value).strip()):
        value = 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    seconds = _in_units(value, _SECONDS)
    if not seconds or seconds > LONGEST_TIMEOUT.total_seconds():
        raise ValueError(
            f'timeout={value!r} is not a duration. Use seconds, such as 600, or "10min", "2h" or '
            "a timedelta, of up to ten years."
        )
    return timedelta(seconds=seconds)


def _in_units(value: object, units: dict[str, int]) -> float | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in units:
        return None
    return float(match[1].replace("_", "")) * units[match[2]]
