"""The models and data that the README runs."""
