"""`python -m lightning_sharded.cli`, as torchrun starts it."""

from lightning_sharded.cli.main import main

main()
