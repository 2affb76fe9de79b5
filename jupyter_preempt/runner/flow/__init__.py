"""What rewritten code calls while it runs: frames, loops, iterators and `with` blocks."""
