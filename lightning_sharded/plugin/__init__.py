"""All that Lightning calls."""
