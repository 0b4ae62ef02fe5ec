"""Process groups and what crosses them.

It owns the mesh and its roles, collectives, agreement among ranks, and random number generators.
"""
