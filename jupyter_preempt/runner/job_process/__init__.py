"""The entry points of the process that runs the user's code."""
