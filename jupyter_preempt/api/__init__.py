"""What a user can do, each written once."""

from .handle import Job, job, jobs

__all__ = ["Job", "job", "jobs"]
