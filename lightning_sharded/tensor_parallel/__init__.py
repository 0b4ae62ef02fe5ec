"""Splitting layers over the tensor-parallel group: plans, their sources, their proof."""
