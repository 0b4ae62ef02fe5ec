"""The engine built on torch FSDP2."""
