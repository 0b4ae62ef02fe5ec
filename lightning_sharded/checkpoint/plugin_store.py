"""Saving through another library's checkpoint plugin, which expects whole tensors on rank 0."""

import contextlib
from typing import Any

from typing_extensions import override

from lightning_sharded.checkpoint.optimizer_keys import with_ids
from lightning_sharded.checkpoint.store import CheckpointStore, PathLike, with_whole_tensors
from lightning_sharded.comm.agreement import share_errors


class PluginStore(CheckpointStore):
    """Gives a `CheckpointIO` what it gets under DDP. Our own folders still load."""

    def __init__(self, plugin: Any) -> None:
        super().__init__(single_file=True)
        self.plugin = plugin

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None
    ) -> None:
        plain = with_ids(with_whole_tensors(checkpoint, keeps=self._is_first_rank))

        def save() -> None:
            if self._is_first_rank:
                self.plugin.save_checkpoint(plain, path, storage_options=storage_options)

        share_errors(save, self._group)

    @override
    def load_checkpoint(
        self, path: PathLike, map_location: Any | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if self._is_folder(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        checkpoint: dict[str, Any] = share_errors(
            lambda: self.plugin.load_checkpoint(path, weights_only=weights_only), self._group
        )
        return checkpoint

    def _is_folder(self, path: PathLike) -> bool:
        with contextlib.suppress(ValueError):  # The plugin may have a protocol of its own.
            return self.location_of(path).is_dir()
        return False

    @override
    def require_usable(self, folder: PathLike) -> None:
        """The plugin has its own way to commit."""

    @override
    def remove_checkpoint(self, path: PathLike) -> None:
        if self._is_first_rank:
            self.plugin.remove_checkpoint(path)

    @override
    def teardown(self) -> None:
        self.plugin.teardown()


def store_for(plugin: Any, earlier: CheckpointStore | None) -> CheckpointStore:
    """Return the plugin if it is ours, or else a store around it, which may be `earlier`."""
    if isinstance(plugin, CheckpointStore):
        return plugin
    is_known = isinstance(earlier, PluginStore) and earlier.plugin is plugin
    return earlier if earlier is not None and is_known else PluginStore(plugin)
