"""A running cell: the code before it, its position, and the content of its checkpoints."""
