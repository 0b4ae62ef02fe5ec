"""Checking the left-out weights of a model that other code builds and loads, in one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_sharded.checkpoint.frozen import FrozenWeight
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.modules.four_bit import is_four_bit, state_of
from lightning_sharded.runtime.state.frozen import always_save
from lightning_sharded.tensors.checksum import checksum_of


class FrozenFromModel:
    """Lightning builds the module and loads it in one call, so this comes between by a hook."""

    def __init__(self, cls: type, weights: list[FrozenWeight]) -> None:
        self._cls, self._weights = cls, weights
        self._has_checked = False

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Return a context in which a new instance of the class supplies what its load lacks."""
        seen: set[int] = set()

        def on_register(module: nn.Module, *_: Any) -> None:
            if self._weights and isinstance(module, self._cls) and id(module) not in seen:
                seen.add(id(module))
                stack.enter_context(module.register_load_state_dict_pre_hook(self._fill))

        hooks = nn.modules.module
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_module_registration_hook(on_register))
            stack.enter_context(hooks.register_module_parameter_registration_hook(on_register))
            yield

    def _fill(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if prefix:
            return
        layer: Any
        for layer in filter(is_four_bit, module.modules()):
            if state_of(layer) is None:
                layer.weight.to(layer.weight.device)  # This packs it in place.
        live = module.state_dict()
        for weight in self._weights:
            for name in weight.names.keys() - state.keys():
                if name not in live:  # Then a strict load names it as a key too many.
                    state[name] = None
                    continue
                state[name] = own = live[name].to(weight.dtype)
                weight.require_same(name, own, int(checksum_of(own)))
        self._has_checked = True

    def finish(self, module: nn.Module) -> None:
        """Call it with the loaded module. It raises a CheckpointError if nothing was checked."""
        if self._weights and not self._has_checked:
            raise CheckpointError(
                f"The checkpoint was saved with save_frozen=False, and {self._cls.__name__} has "
                "loaded it without the module's load_state_dict, so its frozen weights were not "
                "checked. Export it as OUT.ckpt, and load that."
            )
        always_save(module)
