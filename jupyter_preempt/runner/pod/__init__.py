"""What runs on a rented machine beside the job, so that it needs nobody at home."""
