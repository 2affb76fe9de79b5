"""Gives a worker that lacks the kernel's environment one of its own."""
