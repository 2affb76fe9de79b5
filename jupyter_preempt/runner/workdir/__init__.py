"""The job's working folder, and the files that the job writes."""
