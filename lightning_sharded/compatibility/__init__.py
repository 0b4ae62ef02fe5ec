"""Whether the installed libraries have all that the `upstream.py` files use."""
