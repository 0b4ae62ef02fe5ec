"""Finding the parameters that a model gets after it was sharded."""

from torch import Tensor, nn

from lightning_sharded.modules.upstream import child_slots, parameter_slots
from lightning_sharded.sharding.weights.working import current_parameter


class NewParameterWatch:
    """A walk over all modules is too slow for each step, so this looks at their dicts alone."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: list[dict[str, object]] = []
        self._held: list[object] = []  # so that no id is used again
        self._ids: list[int] | None = None

    def _contents(self) -> list[object]:
        return [value for slots in self._slots for value in slots.values()]

    def parameters_if_changed(self) -> list[Tensor]:
        """Return all the parameters if a module or a parameter has come or gone, or else none."""
        if list(map(id, self._contents())) == self._ids:
            return []
        modules = list(self._model.modules())
        self._slots = [get(m) for m in modules for get in (parameter_slots, child_slots)]  # type: ignore[misc]
        self._held = self._contents()
        self._ids = list(map(id, self._held))
        return list(dict.fromkeys(map(current_parameter, self._model.parameters())))
