"""Lightning's CheckpointIO for sharded state."""

from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from typing_extensions import override

from lightning_sharded.checkpoint.export.base_model import with_base_weights
from lightning_sharded.checkpoint.frozen import FROZEN, frozen_weights
from lightning_sharded.checkpoint.store import CheckpointStore, PathLike
from lightning_sharded.checkpoint.stored import with_all_loaded
from lightning_sharded.checkpoint.tree import OWN_KEY


class ShardedCheckpointIO(CheckpointStore, CheckpointIO):
    """Saves all ranks' shards atomically, in a checkpoint that resumes on any layout and engine.

    The strategy uses it by default. To set its options, pass it on every rank, as in
    `Trainer(plugins=[ShardedCheckpointIO(async_save=True)])`. All arguments are keyword-only. It
    also works on one device and under DDP.

    Args:
        async_save: Block only to copy the rank's state to host memory, and write it in the
            background. A failed write is raised by the next save or load, or at the end of the
            Trainer's call. Off by default.
        single_file: `True` writes one plain Lightning file, and `False` a folder with a file for
            each rank. The default, `"auto"`, is a file on a file system, where all ranks write it
            together, and a folder on an object store.
        save_frozen: With `False`, weights that are frozen and unchanged since start-up are left
            out, and a resume checks by checksum that the model has the same ones. Your code must
            build them again, as `from_pretrained` does. Only this package's strategy can save so.
            The default is `True`.
        weights_only: With the default, `True`, loading runs no code from the checkpoint. Pass
            `False` for one that you trust and that holds objects of your own classes.
            `weights_only` in a call such as `trainer.fit` overrides it.
        storage_options: Options for fsspec, such as the endpoint of an object store. The default,
            `None`, passes none.
    """

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any | None = None
    ) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        # A plugin never sees the model, and no hook tells it of another strategy before this.
        if not self.save_frozen and FROZEN not in checkpoint.get(OWN_KEY, {}):
            self._background.wait()
            raise ValueError(
                "save_frozen=False needs Sharded2DStrategy as the strategy and no wrapper around "
                f"this plugin, so {path} was saved with all weights. Use that strategy, which "
                "also runs on one device, or remove the option."
            )

    @override
    def load_checkpoint(
        self, path: PathLike, map_location: Any | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(path, map_location, weights_only)
        if self._mesh is None and frozen_weights(checkpoint):  # Another strategy checks nothing.
            checkpoint = with_all_loaded(with_base_weights(checkpoint))
        return checkpoint
