"""When an attempt takes a checkpoint, and how that is written."""
