"""Checkpoints on disk: the format, writing and reading it, importers and export.

All state here is canonical: it has the names and full shapes of the unwrapped model.
"""
