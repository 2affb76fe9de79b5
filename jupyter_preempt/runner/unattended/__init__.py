"""A pod that fetches its job, builds its environment and runs it, with no client to help."""
