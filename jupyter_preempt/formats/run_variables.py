"""The environment variables through which an attempt's processes find their run."""

BUNDLE = "JUPYTER_PREEMPT_BUNDLE"
RUN = "JUPYTER_PREEMPT_RUN"
ATTEMPT = "JUPYTER_PREEMPT_ATTEMPT"
SCRATCH = "JUPYTER_PREEMPT_SCRATCH"
STAGE = "JUPYTER_PREEMPT_STAGE"  # Set when the job runs on its node's own disk.
TRACER = "JUPYTER_PREEMPT_TRACER"  # The name of the process's file tracer, if it has one.
JOINS = "JUPYTER_PREEMPT_JOINS"  # The first process to import the package joins the attempt then.
# "RANK WORLD_SIZE FOLDER": where torch's ranks meet. With no folder, they have to use its port.
RENDEZVOUS = "JUPYTER_PREEMPT_RENDEZVOUS"
BESIDE = "JUPYTER_PREEMPT_BESIDE"  # In place of RUN, for what `shell` and `forward` start.
# The user sets these.
TRACE = "JUPYTER_PREEMPT_TRACE"  # With 0, the job has no file tracer.
IGNORED_FILES = "JUPYTER_PREEMPT_IGNORE_FILES"  # Paths that a resume neither undoes nor checks.

# Set by the user to `RESTART`: a long call takes no checkpoints, and those that it has are passed over.
LONG_CALLS = "JUPYTER_PREEMPT_LONG_CALLS"
RESTART = "restart"
