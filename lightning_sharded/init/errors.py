"""The error for weights on disk that cannot be loaded."""


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, of an unknown kind, or does not fit the model."""
