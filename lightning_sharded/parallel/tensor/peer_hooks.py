"""Hooks that only one tensor-parallel peer has, as those of a logger on rank 0."""

import zlib

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.modules.hooks import is_any_watched, watching_hooks


class PeerHooks:
    """A block with a hook inside runs in another way, so the peers get hooks that do nothing."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._modules, self._mesh = list(model.modules()), mesh
        self._added: dict[int, RemovableHandle] = {}
        self._watched: list[int] = []

    def fingerprint(self, value: int) -> int:
        """Fold this rank's hooks into `value`. If peers then differ, all must call `equalize`."""
        self.remove()
        everywhere = is_any_watched(())
        self._watched = [i for i, m in enumerate(self._modules) if everywhere or watching_hooks(m)]
        return zlib.crc32(repr(self._watched).encode(), value)

    def equalize(self) -> None:
        """Add an empty hook wherever any peer has a hook. A collective of the peers."""
        anywhere = set().union(*gather_objects(self._watched, self._mesh.same_batch.control))
        for index in anywhere.difference(self._watched):
            self._added[index] = self._modules[index].register_forward_hook(_do_nothing)

    def remove(self) -> None:
        """Remove the hooks that `equalize` added."""
        while self._added:
            self._added.popitem()[1].remove()


def _do_nothing(*_: object) -> None:
    pass
