"""Units that torch's FSDP2 shards, gathers and reduces."""
