"""Waits for, cancels, evicts, resumes and removes jobs."""
