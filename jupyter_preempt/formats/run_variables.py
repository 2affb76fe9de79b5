"""The environment variables through which an attempt's processes find their run."""

BUNDLE = "JUPYTER_PREEMPT_BUNDLE"
RUN = "JUPYTER_PREEMPT_RUN"
ATTEMPT = "JUPYTER_PREEMPT_ATTEMPT"
SCRATCH = "JUPYTER_PREEMPT_SCRATCH"
STAGE = "JUPYTER_PREEMPT_STAGE"  # Set when the job runs on its node's own disk.
