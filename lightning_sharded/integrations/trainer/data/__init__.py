"""The loaders that the Trainer iterates, and the steps of a rank that has no batch left."""
