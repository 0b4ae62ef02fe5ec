"""What is checked of a model before it is sharded, and of the ranks between steps."""
