"""The strategy and the checkpoint plugin for Lightning's Trainer."""
