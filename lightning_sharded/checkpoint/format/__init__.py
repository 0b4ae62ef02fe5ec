"""What the files of a checkpoint hold. See docs/checkpoint-format.md."""
