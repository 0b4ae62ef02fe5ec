"""Other projects' own models, each through fit, its own way of saving, and loading."""
