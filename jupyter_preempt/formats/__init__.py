"""The files that the submitting side and the worker both read and write.

A copy of this package is in every bundle, so it needs only Python 3.9 and its standard library.
"""
