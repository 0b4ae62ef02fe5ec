"""`global_batch_size`: the Trainer accumulates, and counts as one device with that batch would."""
