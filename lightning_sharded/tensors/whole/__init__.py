"""Sharded parameters, gradients and optimizer state that behave as the whole tensor.

The user holds proxies (`proxies.py`). An operation on one runs on the gathered tensor, unless an
allow-list says that the shards will do (`operations.py`). Any subset of the ranks may read
(`reads.py`). A barrier comes before each write, so that no read sees half of one (`access.py`).
"""
