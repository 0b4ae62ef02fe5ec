"""The start-up check that stands in place of upper limits on versions."""

import functools
import importlib.metadata
import inspect
import pkgutil
import warnings
from types import CodeType
from typing import Any

from packaging.version import Version

from lightning_sharded.compatibility.names import NEWEST_TESTED, PRIVATE_NAMES


@functools.cache
def require_private_names(library: str) -> None:
    """Raise an ImportError if a library of `PRIVATE_NAMES` lacks a name that we use.

    It warns of a release that is newer than any tested one, since a name may change its meaning.
    """
    missing = [
        f"{path.replace(':', '.')}.{name}"
        for path, names in PRIVATE_NAMES[library].items()
        for name in _missing_from(path, names.split())
    ]
    installed, tested = importlib.metadata.version(library), NEWEST_TESTED[library]
    if missing:
        raise ImportError(
            f"lightning_sharded relies on {', '.join(missing)}, which {library} {installed} lacks. "
            f'Upgrade lightning_sharded, or run: pip install "{library}=={tested}.*"'
        )
    if Version(installed).release[:2] > Version(tested).release:
        warnings.warn(
            f"lightning_sharded was tested up to {library} {tested}, and {installed} is installed. "
            "Run `lightning-sharded check` once, to compare its results with one device's.",
            stacklevel=2,
        )


def require_behaviour(holds: bool, library: str, behaviour: str) -> None:
    """Raise an ImportError if a probe has found that the library no longer behaves as we need."""
    if not holds:
        installed, tested = importlib.metadata.version(library), NEWEST_TESTED[library]
        raise ImportError(
            f"lightning_sharded relies on {behaviour}, which is not so in {library} {installed}. "
            f'Upgrade lightning_sharded, or run: pip install "{library}=={tested}.*"'
        )


def _missing_from(path: str, names: list[str]) -> list[str]:
    try:
        owner: Any = pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError):
        return names
    missing = [name for name in names if not hasattr(owner, name)]
    if missing and inspect.ismodule(owner) and hasattr(owner.__loader__, "get_code"):
        # An attribute of instances shows only in the code that sets it.
        mentioned = _names_in(owner.__loader__.get_code(owner.__name__))  # type: ignore[union-attr]
        missing = [name for name in missing if name not in mentioned]
    return missing


def _names_in(code: CodeType | None) -> set[str]:
    if code is None:
        return set()
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*inner)
