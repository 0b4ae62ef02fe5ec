"""Sharding weights and gradients over ranks, and gathering them for each use.

An `Engine` does that for one model. `calls.py` runs around each forward, `gradients/` in backward,
and `backends/` has what differs between FSDP2 and ZeRO-3.
"""
