"""Lightning's `BatchSizeFinder` and `Tuner.scale_batch_size`, on several ranks."""
