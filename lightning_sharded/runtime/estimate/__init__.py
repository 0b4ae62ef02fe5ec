"""What a rank would hold and send, found in one process and with no weights.

`state.py` counts parameters, gradients and the optimizer's state from their shapes. For
activations, `trace.py` runs one step of a split copy of the model on the hollow tensors of
`hollow.py`. `step.py` adds what the engine gathers and reduces during that step, and `search.py`
does all this for each layout and option.
"""
