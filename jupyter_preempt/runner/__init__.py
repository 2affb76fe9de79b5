"""Runs a bundle on a worker.

A copy of this package travels in every bundle. It needs Python 3.9 and the standard library, and
imports a framework only after the job has.
"""
