from lightning_sharded.cli.main import main

main()
