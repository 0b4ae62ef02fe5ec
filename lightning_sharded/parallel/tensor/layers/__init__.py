"""The split layers. They keep their classes, and compute on this rank's part of a weight."""
