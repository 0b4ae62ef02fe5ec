"""Between a live model with its optimizers, and a checkpoint."""
