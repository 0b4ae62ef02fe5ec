"""Sharded tensors: where a shard lies, and the classes that act as the whole tensor."""
