"""`skip_padding`: no work on the positions that an attention mask hides.

Between modules the activations keep their padded shape, so a model's own code and the user's hooks
see what they expect. A module that treats each token alone gets only the kept tokens, side by side,
and its result is padded again with zeros (`tokens.py`). Attention runs row by row (`attention.py`).

Note [What may be skipped]

Nothing tells us that a model ignores its padding: a convolution, a pooling or an unmasked label
may read it. So each module in a block first runs on the padded batch, and is *probed* (`sites.py`):

1. Each operation on its tokens must be on an allow-list (`tokenwise.py`). Linear layers and
   Hugging Face's experts are known to pass.
2. In the real backward pass, the gradient of its output must be zero at each hidden position.
   That shows that the loss does not depend on those outputs.

Before the optimizer's step all ranks join their findings (`skipping.py`), and the modules that have
passed skip from then on. A later batch may differ, so the second test goes on. If it fails, the
gradient is not one device's, and all ranks raise before any weight changes.
"""
