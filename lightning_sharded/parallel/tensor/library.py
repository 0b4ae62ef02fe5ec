"""The blocks that may compute on bare parts, with no guard: Hugging Face's own, unchanged."""

from typing import Any

from torch import nn

from lightning_sharded.modules.forwards import stored_callables

# transformers wraps the forward of many attention classes with a decorator from `kernels`.
_TRUSTED = ("transformers", "kernels", "peft", "bitsandbytes", "torchao", "torch")


def is_hugging_face(module: nn.Module) -> bool:
    """Whether the module's class is one of the transformers package."""
    return type(module).__module__.startswith("transformers.")


def is_library_code(module: nn.Module) -> bool:
    """Whether all the code that a call runs is that of Hugging Face or torch."""
    code = [type(inner).forward for inner in module.modules()]
    code += [value for inner in module.modules() for value in stored_callables(inner).values()]
    code += [type(inner) for inner in module.modules()]
    return is_hugging_face(module) and all(_package_of(each) in _TRUSTED for each in code)


def _package_of(code: Any) -> str:
    code = getattr(code, "func", code)  # of a partial
    # functools.wraps copies __module__, but not the globals.
    name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    return (name or "torch").partition(".")[0]
