"""`check`: a tiny model on each layout and engine, compared with one device."""
