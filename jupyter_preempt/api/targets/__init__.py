"""Decides where a job runs, and prepares that place for it."""
