"""What a notebook shows of jobs."""
