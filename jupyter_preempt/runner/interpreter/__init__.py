"""Reads the frames that CPython is running, and makes code that goes on from one."""
