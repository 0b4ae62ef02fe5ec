"""Logits that are never built.

A language model's logits have a row for each token and a column for each word. They are its largest
tensor, yet a loss needs only a few numbers from each row, and none from a row with no label.

1. `heads.py` makes an output layer return a `Logits` (`stand_in.py`) in place of its product.
2. That holds a `Recipe` (`recipe.py`): the layer's input, a copy of its weight, and what has been
   done to the logits since. The copy outlasts the layer's gather, and a later update too.
3. `rules.py` adds views, casts and scales to the recipe. It sends cross-entropy, `logsumexp`,
   `gather` and `argmax` to `chunks.py`, which computes a few rows at a time.
4. Any other use builds the logits, as `tensors/activation.py` describes.

Note [The gradient of the logits]

A `Logits` has a *part*, as a split activation does. Here that is a placeholder with the whole
shape and no values. The placeholders form the autograd graph that the real tensors would. But a
chunked loss sends its gradient straight to the layer's input and weight, and none along that graph.
It sends a whole gradient along the graph only if a hook or `autograd.grad` looks for one there, or
if a second derivative is wanted.

Note [Logits under tensor parallelism]

Each peer computes the gradient for its own columns, as its split layer would. A row's normalizer
needs all columns. By default each peer gets the whole weight for that when the layer is called. No
later use then needs another rank, so code under `is_global_zero` may read the logits. With
`split_logits=True` the peers exchange a few numbers for each row instead, and all must take part.
"""
