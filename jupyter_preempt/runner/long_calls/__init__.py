"""Takes checkpoints inside calls that run for long, whoever has written them."""
