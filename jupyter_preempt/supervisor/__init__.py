"""The background process that launches, watches and restarts the active jobs of a store."""
