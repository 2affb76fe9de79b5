"""Reads and rewrites the job's source."""
