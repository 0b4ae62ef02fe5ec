"""A sharded model with no Lightning in it: the order of the stages, and all the wiring.

`parallelize()` builds a `ShardedModel`, which a training loop drives.
"""
