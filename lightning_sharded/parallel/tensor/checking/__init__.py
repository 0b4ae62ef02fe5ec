"""Checking on a copy that a split block gives the outputs and gradients of the whole one."""
