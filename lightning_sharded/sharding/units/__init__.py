"""Units, the groups of parameters that are gathered together, and how a model gets them."""
