"""Turns a cell, a notebook or a command into a queued job."""
