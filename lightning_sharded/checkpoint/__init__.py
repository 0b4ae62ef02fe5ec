"""Canonical state on disk."""
