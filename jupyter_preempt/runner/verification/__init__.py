"""Checks a resume: its state against the saved one, and its repeated steps against the first."""
