"""Activations that stay split among the peers, and that any code can take for whole ones."""
