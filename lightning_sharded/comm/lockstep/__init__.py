"""Keeping the ranks in step."""
