"""Which rank gets which sample: samplers, loaders, the position in an epoch, and shared batches."""
