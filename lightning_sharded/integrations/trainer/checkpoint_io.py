"""Lightning's CheckpointIO for sharded state."""

from lightning.pytorch.plugins import CheckpointIO

from lightning_sharded.checkpoint.store import CheckpointStore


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
        save_frozen: With `False`, frozen weights are left out, and a resume checks that the model
            has the same ones. The default is `True`.
        weights_only: With the default, `True`, loading runs no code from the checkpoint. Pass
            `False` for one that you trust and that holds objects of your own classes.
            `weights_only` in a call such as `trainer.fit` overrides it.
        storage_options: Options for fsspec, such as the endpoint of an object store. The default,
            `None`, passes none.
    """
