"""What runs on a pod beside the job, so that the job goes on while the client is off."""
