"""The file tracer: a process that sees the job's file operations before the kernel carries them out.

It sees those of C code and of subprocesses too, and needs neither root nor a user namespace.
"""
