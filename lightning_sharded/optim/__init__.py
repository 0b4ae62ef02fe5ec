"""Running the user's optimizer: on bare shards if its class is known, or else on whole tensors."""
