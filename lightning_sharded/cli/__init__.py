"""The `lightning-sharded` command."""
