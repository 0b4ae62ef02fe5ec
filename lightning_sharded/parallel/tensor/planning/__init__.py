"""Deciding which layers to split, and how. `resolve.py` has the order."""
