"""Stopping all ranks together, on a signal or an exception, and saving as they do."""
