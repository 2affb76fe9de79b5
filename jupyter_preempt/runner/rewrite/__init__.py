"""Reads the job's source, and rewrites its loops so that a resume can enter them in the middle."""
