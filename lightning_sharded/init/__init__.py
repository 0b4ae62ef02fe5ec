"""Where the first values of weights come from, when no rank can hold the whole model.

It owns deferred initialization, models on the meta device and pretrained weights.
"""
