"""What a rank would hold and send, and how long it would take, found with no weights.

`state.py` counts parameters, gradients and the optimizer's state from their shapes. For
activations, `trace.py` runs one step of a split copy of the model on the shape-only tensors of
`shape_only.py`. `dry_run.py` has the real scheduler gather and reduce for that step, and
`traffic.py` adds up what is sent. `clock.py` turns the traced `work.py` and those transfers into
seconds on the devices and links of `hardware.py`. `estimator.py` joins these for one layout and its
options, and `search.py` tries the others.
"""
