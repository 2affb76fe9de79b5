"""What a job does for itself under Slurm, and what the backend must agree with it on."""
