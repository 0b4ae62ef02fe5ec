"""When units are gathered, prefetched, kept, released and reduced."""
