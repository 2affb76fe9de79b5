"""Keeps job records on disk."""
