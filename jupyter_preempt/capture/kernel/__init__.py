"""What the kernel has run, and what its variables hold."""
