"""Lightning's CheckpointIO for sharded state."""

from lightning.pytorch.plugins import CheckpointIO

from lightning_sharded.checkpoint.store import CheckpointStore


class ShardedCheckpointIO(CheckpointStore, CheckpointIO):
    """Saves each rank's shards atomically, in a folder that resumes on any layout.

    Args:
        async_save: Block only to copy the state, and write in the background.
        single_file: Write one plain Lightning file. Rank 0 then holds the whole state as it saves.
        weights_only: False lets a file that you trust run code as it loads.
        storage_options: For fsspec, such as the endpoint of an object store.
    """
