"""The user's optimizer on sharded parameters: its step, its state, and gradient clipping."""
