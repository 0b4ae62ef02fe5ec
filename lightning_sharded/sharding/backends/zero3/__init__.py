"""Units that DeepSpeed's ZeRO-3 shards, gathers and reduces."""
