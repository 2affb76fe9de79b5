"""Keeps a job's folder here and its folder at a site in step."""
