"""Running one of our modules again, so that it imports `pytorch_lightning`. No source changes."""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from lightning_sharded.compatibility.names import in_pytorch_lightning

TRAINER = "lightning_sharded.integrations.trainer"


def twin_of(name: str) -> ModuleType:
    """Return the copy of the module with this name whose Lightning is `pytorch_lightning`."""
    own_part = name.removeprefix("lightning_sharded.").removeprefix("integrations.")
    twin_name = f"{__package__}.{own_part}"
    if twin_name not in sys.modules:
        original: Any = importlib.util.find_spec(name)
        spec: Any = importlib.util.spec_from_file_location(twin_name, original.origin)
        module = sys.modules[twin_name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        spec.loader.exec_module(module)
    return sys.modules[twin_name]


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    if not f"{name}.".startswith(f"{TRAINER}."):
        return __import__(in_pytorch_lightning(name), globals, locals, fromlist, level)
    module = twin_of(name)
    for member in fromlist:
        if not hasattr(module, member):  # as in `from package import module`
            setattr(module, member, twin_of(f"{name}.{member}"))
    return module
