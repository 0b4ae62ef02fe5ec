"""The strategy's arguments, and those that change how a model runs."""
