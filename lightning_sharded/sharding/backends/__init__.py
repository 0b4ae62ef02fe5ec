"""The libraries that shard, gather and reduce a unit. `choice.py` lists them."""
