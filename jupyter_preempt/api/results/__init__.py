"""What a job has produced: variables, files, logs and metrics."""
