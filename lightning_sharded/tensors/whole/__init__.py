"""Sharded parameters, gradients and optimizer state that behave as the whole tensor.

The rule: a tensor is sharded only while all ranks are known to hold parts of the same values.
Parameters, their gradients and the optimizer's state always are. A copy of one stays sharded if the
next barrier finds that every rank has made it, from the same sharded tensors and numbers, and for
as long as all ranks write the same to it. Anything else is the rank's own, and whole.

The user holds proxies (`proxies.py`). An operation on one runs on the gathered tensor, unless an
allow-list says that the shards will do (`operations.py`). Any subset of the ranks may read
(`reads.py`). A barrier comes before each write, so that no read sees half of one (`access.py`).
"""
