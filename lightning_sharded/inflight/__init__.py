"""What is being gathered, in which order, and how ranks stay in step while they do it."""
