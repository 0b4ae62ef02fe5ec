"""Files on any file system: paths, atomic commits, and cleaning up beside other jobs."""
