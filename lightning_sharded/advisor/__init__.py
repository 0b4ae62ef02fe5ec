"""What a rank would hold and send, found in one process and with no weights.

`state.py` counts parameters, gradients and the optimizer's state from their shapes. For
activations, `trace.py` runs one step of a split copy of the model on the shape-only tensors of
`shape_only.py`. `memory.py` and `traffic.py` add what the engine gathers and reduces in that step.
`estimator.py` joins these for one layout and its options, and `search.py` tries the others.
"""
