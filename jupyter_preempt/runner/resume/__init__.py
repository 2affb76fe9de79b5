"""Goes on from a checkpoint: with the same code or edited code, on the same hardware or other."""
