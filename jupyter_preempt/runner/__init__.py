"""Runs a bundle on a worker.

A copy of this package is in every bundle. It needs Python 3.9 and the standard library, and imports
a framework only after the job has. docs/architecture.md lists its layers.
"""
