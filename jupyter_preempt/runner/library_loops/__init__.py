"""Checkpoints inside a library's training loop. `tracking` is the mechanism, with an adapter each."""
