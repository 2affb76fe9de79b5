"""The parent process of an attempt. It starts the job's processes and reports how they end."""
