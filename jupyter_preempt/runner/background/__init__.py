"""The job's threads, pools and child processes: how they stop for a checkpoint, and go on from one."""
