"""Tables of what our tensor classes do for a torch function, in place of their default."""

from collections.abc import Callable
from typing import Any

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""It takes the function, its positional arguments and its keyword arguments."""


class Rules(dict[str, Rule]):
    """One module's rules, by the function's name. They apply once a class has registered them."""

    def add(self, names: str) -> Callable[[Rule], Rule]:
        """Return a decorator that lists a rule under these names, separated by spaces."""

        def listed(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return listed
