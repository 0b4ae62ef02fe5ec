"""What one device computes over the whole global batch, where each rank has only a part of it.

A loss or a logged value is nearly always a function of a few means and sums over the batch.

1. `watch.py` sees the torch calls of a step, outside its layers.
2. From those, `tracing.py` finds each scalar's formula: the means and sums in it, with their
   counts, and the arithmetic that joins them (`formulas.py`).
3. At the start of the backward pass, the ranks exchange these few numbers (`exchange.py`).
4. `combine.py` evaluates the formula on the means and sums of the global batch. That is one
   device's value, and its derivatives are the weights of this rank's gradients.

`global_batch.py` drives these. `batch_norm.py` and `buffers.py` do the like for what a forward pass
stores, and `loss_weights.py` is for a count that the user gives. `window.py` joins the
micro-batches of a `global_batch_size`.
"""
