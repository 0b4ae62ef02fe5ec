"""Tensor parallelism: each peer holds and computes a part of a layer.

`planning/` decides what to split, `checking/` checks that on a copy, `apply.py` installs the
`layers/`, and `activations/` has the tensors that pass between those.
"""
