"""What state a job is in, and why."""
