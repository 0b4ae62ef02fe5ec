"""Readers for other programs' checkpoint folders. `formats.py` lists them."""
