"""Moves values to other devices than they were made on, in a kernel or in an earlier attempt.

Code decides for itself where its tensors go, in ways that no reading of its text can follow. So the
set-up code is run on the new hardware, and `merge` puts the saved numbers into what it made.
"""
