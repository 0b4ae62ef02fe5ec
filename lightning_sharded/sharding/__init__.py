"""Sharding weights and gradients over ranks, and gathering them for each use.

A `ParameterManager` does that for one model. `calls.py` runs around each forward, and `gradients/`
in backward. An `Engine` from `backends/` is what differs between FSDP2 and ZeRO-3.
"""
