"""Reaches a running job's worker, with a shell or a forwarded port."""
