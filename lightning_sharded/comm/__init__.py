"""Process groups and what crosses them: the mesh and its roles, collectives, agreement among
ranks, and random number generators.
"""
