"""Tables of what our tensor classes do for a torch function, in place of their default."""

from collections.abc import Callable
from typing import Any

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""It takes the function, its positional arguments and its keyword arguments."""


_TORCHS_MODULES = frozenset(
    "torch torch._tensor torch._C._nn torch._C._linalg torch.functional torch.nn.functional".split()
)


def is_torchs(func: Any) -> bool:
    """Whether a rule may take the function by its name, which another library's may have too."""
    return (getattr(func, "__module__", None) or "torch") in _TORCHS_MODULES


class Rules(dict[str, Rule]):
    """One module's rules, by the function's name. They apply once a class has registered them."""

    def add(self, names: str) -> Callable[[Rule], Rule]:
        """Return a decorator that lists a rule under these names, separated by spaces."""

        def listed(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return listed
