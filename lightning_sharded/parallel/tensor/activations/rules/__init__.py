"""The allow-list of what can be computed on the parts of a SplitTensor. All else gathers it.

A rule gets the function and its arguments. It returns None for a call that it does not know to be
equal, such as one that mixes values along the split dimension.
"""
