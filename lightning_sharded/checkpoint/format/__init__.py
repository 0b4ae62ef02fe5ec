"""What the files of a checkpoint hold. See docs/reference/checkpoint-format.md."""
