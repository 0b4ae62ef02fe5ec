"""Sharding over the data-parallel group, behind one interface."""
