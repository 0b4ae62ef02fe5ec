"""The layers that multiply by a matrix.

`LinearKind` (`plain.py`) is all that planning and the split forwards know of how a layer stores its
weight. To support another library's layer, subclass it and list it in `layers.py`.
"""
