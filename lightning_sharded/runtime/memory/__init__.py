"""`activation_checkpointing="auto"`, which keeps as many activations as `memory_limit` allows.

Each block runs under torch's checkpointing, but `saved.py` also keeps what autograd saves in it.
So the choice to drop a block's activations can wait until memory is really short.

1. A batch of a new size drops everything, and `meter.py` measures what it needs even so.
2. In other batches, `budget.py` adds the kept bytes to that before and after each block. While the
   sum is over the limit, it drops first what `elementwise.py` can compute again from other saved
   tensors, and then whole blocks, the earliest first.
3. The first kind of dropping is a rank's own affair. A block's second pass may communicate, so at
   the start of backward all ranks drop the blocks that any has dropped.
4. What a batch of this size has left unused before goes to resident weights.
"""
