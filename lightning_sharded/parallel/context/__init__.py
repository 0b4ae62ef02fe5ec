"""Context parallelism: ranks with one batch each compute a share of its tokens.

Between blocks the tokens are a `SplitTensor`, so an operation with no rule gathers them and is
right. `tokens.py` splits them at the entry of the block stack. Around attention, `exchange.py`
trades them for heads: the block then sees all tokens, as it does under tensor parallelism among
all ranks with this batch. `planning.py` checks it in that form, and `apply.py` installs it all.

The engines take the mean of a weight's gradient over these ranks. So wherever a weight meets only
a rank's own tokens, its gradient is multiplied by the number of ranks.
"""
