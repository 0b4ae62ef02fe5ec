"""Writers for the files that other programs read. They need no process group."""
