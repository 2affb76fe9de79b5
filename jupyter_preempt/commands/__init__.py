"""The one command tree behind `preempt` and `%preempt`."""
